"""The plots of a run: its labels, and its curves above sample predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mapsam_edge.evaluation.plots import plot_comparison, save_plot, split_cases_by_feature
from mapsam_edge.labels.sample import Sample
from mapsam_edge.training.dataset import TrainingDataset
from mapsam_edge.training.sampling import select_stratified_tiles
from mapsam_edge.training.trainer import Trainer
from mapsam_edge.training.validation import Predictions
from mapsam_runtime.arrays import THRESHOLD_UINT8
from mapsam_runtime.files import atomic_write

_LABEL_TILE_COUNT, _PREDICTION_TILE_COUNT = 12, 6


def save_label_plot(path: Path, dataset: TrainingDataset) -> None:
    features, tile_size = dataset.model.features, dataset.model.tiles.default_size
    tile_count = _LABEL_TILE_COUNT * len(features)
    tiles = select_stratified_tiles(dataset.train_samples, tile_size, tile_count)
    cases = [(tile, tile.foreground) for tile in tiles]
    cases = split_cases_by_feature(cases, features, _LABEL_TILE_COUNT)
    save_plot(plot_comparison(cases, "Green: your labels, as they were read."), path)


def save_training_plot(
    path: Path, trainer: Trainer, samples: Sequence[Sample], thresholds: Sequence[float]
) -> None:
    features, tile_size = trainer.model.features, trainer.model.tiles.default_size
    tiles = select_stratified_tiles(samples, tile_size, _PREDICTION_TILE_COUNT * len(features))
    predictions = Predictions.from_trainer(trainer, tiles)
    feature_arrays = map(predictions.shift_feature, range(len(features)), thresholds)
    masks = [np.dstack(arrays) > THRESHOLD_UINT8 for arrays in zip(*feature_arrays, strict=True)]
    cases = list(zip(tiles, masks, strict=True))
    image = plot_comparison(split_cases_by_feature(cases, features, _PREDICTION_TILE_COUNT))
    height = 12 * image.height / image.width
    figure = Figure((12, 3 + height), layout="constrained")
    axes = figure.subplot_mosaic([["loss", "iou"], ["tiles", "tiles"]], height_ratios=[2.5, height])
    losses = np.array(trainer.state.losses)
    window_size = max(1, len(losses) // 50)
    moving_average = np.convolve(losses, np.ones(window_size) / window_size, "valid")
    axes["loss"].plot(losses, color="lightgrey")
    axes["loss"].plot(np.arange(window_size - 1, len(losses)), moving_average)
    axes["loss"].set(title="Training loss", xlabel="Step")
    curve = np.array(trainer.state.validation_curve).reshape(-1, 2)
    axes["iou"].plot(*curve.T, marker="o")
    title = "Validation IoU" if len(curve) else "No validation set"
    axes["iou"].set(title=title, xlabel="Step", ylim=(0, 1))
    axes["tiles"].imshow(image)
    axes["tiles"].set_axis_off()
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, format="png")
