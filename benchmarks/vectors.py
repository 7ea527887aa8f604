"""Measure how the time and memory of `vectorise` scale with the area, by mask pattern.

python -m benchmarks.vectors
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import mapsam_edge
from benchmarks.common import measure_seconds, print_row, run_in_subprocess
from benchmarks.sheets import write_repeated_strip
from mapsam_export.synthetic_map import draw_map
from tests.helpers import DATA_DIRECTORY

AREA_FACTOR = 10


def draw_roads(spacing):
    return np.pad(draw_map(2 * spacing, 2 * spacing, 4)[1], (0, 2 * spacing), "symmetric")


def read_blocks():
    return np.asarray(Image.open(DATA_DIRECTORY / "paris-1925/blocks.png").convert("L")) > 127


def draw_holes():
    return np.pad(np.zeros((2, 2), bool), 2, constant_values=True)


def draw_noise():
    return np.random.default_rng(0).random((500, 500)) > 0.5


# The pattern factory, the megapixels of the smaller mask, and the geometry types
CASES = {
    "Roads 500 px apart": (lambda: draw_roads(500), 30, ("lines", "polygons")),
    "Roads 100 px apart": (lambda: draw_roads(100), 30, ("lines", "polygons")),
    "Building blocks": (read_blocks, 30, ("polygons",)),
    "A hole every 6 px": (draw_holes, 0.4, ("lines", "polygons")),
    "A checkerboard of pixels": (lambda: np.eye(2, dtype=bool), 0.1, ("lines", "polygons")),
    "Noise": (draw_noise, 0.4, ("lines", "polygons")),
}


def write_mask(path, pattern, megapixels):
    size_px = round((megapixels * 1e6) ** 0.5)
    strip = np.tile(pattern, (1 + 500 // len(pattern), 1 + size_px // pattern.shape[1]))
    strip = strip[:, :size_px, None] * np.uint8(255)
    write_repeated_strip(path, strip, size_px, tiled=True, compress="deflate")
    return path


def time_vectorise(mask_path, geometry_type):
    def vectorise_mask(path):
        output_path = Path(mask_path).with_suffix(".gpkg")
        mapsam_edge.vectorise(path, geometry_type, output_path, overwrite=True)

    vectorise_mask(Path(mask_path).with_name("warm-up.tif"))  # Imports the libraries.
    return measure_seconds(lambda: vectorise_mask(mask_path))


if __name__ == "__main__":
    ratio_headers = f"At {AREA_FACTOR} times the area: time", "Memory"
    print_row("Mask", "Megapixels", "Seconds", "MB", *ratio_headers)
    with tempfile.TemporaryDirectory() as work_directory:
        write_mask(Path(work_directory, "warm-up.tif"), draw_roads(100), 0.05)
        for case_name, (create_pattern, megapixels, geometry_types) in CASES.items():
            mask_paths = [
                write_mask(
                    Path(work_directory, f"{factor}.tif"), create_pattern(), megapixels * factor
                )
                for factor in (1, AREA_FACTOR)
            ]
            for geometry_type in geometry_types:
                small_cost, large_cost = (
                    run_in_subprocess("vectors", "time_vectorise", path, geometry_type)
                    for path in mask_paths
                )
                ratios = (f"{ratio:.1f}" for ratio in np.divide(large_cost, small_cost))
                print_row(f"{case_name}, {geometry_type}", megapixels, *small_cost, *ratios)
