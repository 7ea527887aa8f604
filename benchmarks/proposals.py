"""IoU after training on proposed versus random regions. The Dufour labels simulate the user.

python -m benchmarks.proposals [SEED ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import print_row
from mapsam_edge.inputs.discovery import find_sheets
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.models.incremental_model import load_incremental_model
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.project.project import Project
from mapsam_edge.training.dataset import TrainingDataset, load_dataset
from mapsam_edge.training.incremental import IncrementalTrainer
from mapsam_edge.training.network_trainers import UNetTrainer
from mapsam_edge.training.prediction import create_sheet_predictor
from mapsam_edge.training.presets import Budget
from mapsam_edge.training.validation import Predictions
from mapsam_edge.web.studio.active_learning import ActiveLearningSampler
from mapsam_edge.web.studio.sheet_view import window_to_polygon
from mapsam_runtime.model import GeometryStats, GeometryType, Model
from tests.helpers import DATA_DIRECTORY

REGION_COUNT, REGION_SIZE, FINAL_STEP_COUNT = 10, 320, 800
BUDGETS_PER_REGION = [Budget(100)]
GEOMETRY_STATS = GeometryStats(GeometryType.LINES, 11, 4000, 1000, 30, 0, 1)
MODEL = Model(("roads",), TILE_SIZES, geometry_stats=(GEOMETRY_STATS,))
ROADS_DIRECTORY = DATA_DIRECTORY / "dufour-roads"


def label_candidate(candidate):
    stem, (top, left, height, width) = Path(candidate.sheet.source.name).stem, candidate.window
    mask = Image.open(next(ROADS_DIRECTORY.glob(f"annotation/train/{stem}.*"))).convert("L")
    label = np.asarray(mask)[top : top + height, left : left + width, None]
    return Sample(stem, candidate.pixels, label, np.ones(label.shape, bool))


def collect_proposed_samples(sampler, seed, project):
    trainer, regions, samples, predictor = IncrementalTrainer(project, seed), [], [], None
    for _ in range(REGION_COUNT):
        train_samples = samples[:-1]  # The trainer lags the user by one region.
        if any(sample.foreground.any() for sample in train_samples):
            list(trainer.train_rounds(TrainingDataset(MODEL, train_samples), BUDGETS_PER_REGION))
            network, _ = load_incremental_model(project.incremental_model_path)
            predictor = create_sheet_predictor(network, MODEL)
        candidate = sampler.propose_candidate(regions, predictor)
        regions.append((candidate.sheet.source.uri, 1, window_to_polygon(candidate.window)))
        samples.append(label_candidate(candidate))
    return samples


def measure_test_iou(train_samples, seed, test_samples):
    torch.manual_seed(seed)
    trainer = UNetTrainer(ThinUNet(1), MODEL, train_samples, Budget(FINAL_STEP_COUNT), seed)
    trainer.fit()
    return Predictions.from_trainer(trainer, test_samples).count_pixels(0, -0.25).iou


if __name__ == "__main__":
    sources = [sheet.source for sheet in find_sheets(ROADS_DIRECTORY / "train")]
    options = LabelOptions(labels=ROADS_DIRECTORY / "annotation/test")
    test_samples = load_dataset(
        [ROADS_DIRECTORY / "test"], None, MODEL, options, False
    ).train_samples
    print_row("Seed", "Proposed: IoU", "Random: IoU", "Proposed: % road", "Random: % road")
    rows = []
    for seed in map(int, sys.argv[1:] or range(8)):
        sampler = ActiveLearningSampler(sources, REGION_SIZE, seed)
        sampler.ready_event.wait()
        shuffled_candidates = np.random.default_rng(seed).permutation(sampler.candidates)
        with tempfile.TemporaryDirectory() as project_path:
            proposed_samples = collect_proposed_samples(sampler, seed, Project(Path(project_path)))
        datasets = proposed_samples, list(map(label_candidate, shuffled_candidates[:REGION_COUNT]))
        ious = [measure_test_iou(samples, seed, test_samples) for samples in datasets]
        road_percentages = [
            100 * np.mean([sample.foreground.mean() for sample in samples]) for samples in datasets
        ]
        rows.append(ious + road_percentages)
        print_row(seed, *rows[-1])
    print_row("Mean", *np.mean(rows, 0))
