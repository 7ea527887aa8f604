"""Measure how well the report ranks sheets by their error count, among blank pages.

python -m benchmarks.ranking roads.mapsam [SPLIT ...]
"""

import csv
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import mapsam_edge
from benchmarks.common import print_row
from tests.helpers import DATA_DIRECTORY, read_mask

DATASET_PATH = DATA_DIRECTORY / "dufour-roads"


def draw_blank_page(seed):
    """Return a page with a random background colour, and low- and high-frequency noise."""
    rng = np.random.default_rng(seed)
    smooth_noise = ndimage.gaussian_filter(rng.normal(size=(1000, 1000, 1)), (40, 40, 0))
    white_noise = rng.normal(0, seed % 5, smooth_noise.shape)
    background = np.array([250, 245, 230]) - rng.uniform(0, 40)
    pixels = background + seed * smooth_noise / smooth_noise.std() + white_noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def measure_ranking(engine, splits, work_directory):
    """Return each Dufour sheet's error pixel count in report order, and the blank pages' ranks."""
    scan_directory, results_directory = work_directory / "scans", work_directory / "results"
    scan_directory.mkdir()
    for seed in range(10):
        draw_blank_page(seed).save(scan_directory / f"blank {seed}.jpg")
    for split in splits:
        (scan_directory / split).symlink_to(DATASET_PATH / split)
    mapsam_edge.infer(engine, scan_directory, results_directory)
    error_counts, blank_ranks = [], []
    with mapsam_edge.report(results_directory).table.open(encoding="utf-8-sig") as csv_file:
        for row in csv.DictReader(csv_file):
            if row["sheet"].startswith("blank"):
                blank_ranks.append(int(row["rank"]))
                continue
            label_path = (DATASET_PATH / "annotation" / row["sheet"]).with_suffix(".png")
            label = np.asarray(Image.open(label_path).convert("L")) > 127
            error_counts.append(int((label ^ read_mask(results_directory / row["mask"])).sum()))
    return error_counts, blank_ranks


def compute_concordance(error_counts):
    """Return the fraction of pairs in `error_counts` that are in descending order."""
    return np.mean([a > b for a, b in itertools.combinations(error_counts, 2)])


if __name__ == "__main__":
    engine, splits = sys.argv[1], sys.argv[2:] or ["val", "test"]
    with tempfile.TemporaryDirectory() as work_directory:
        error_counts, blank_ranks = measure_ranking(engine, splits, Path(work_directory))
    print_row("Error pixels, in report order", " ".join(map(str, error_counts)))
    print_row("Ranks of the blank pages", " ".join(map(str, blank_ranks)))
    print_row("Pairs ranked by descending error count", f"{compute_concordance(error_counts):.0%}")
