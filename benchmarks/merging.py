"""Measure the accuracy of `merge` on a split sheet, and its cost on a large collection.

python -m benchmarks.merging roads.mapsam
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine

import mapsam_edge
from benchmarks.common import build_mosaic, print_row, run_in_subprocess
from benchmarks.sheets import GEOREFERENCING
from mapsam_runtime.tiling.pipeline import predict_image
from tests.helpers import DATA_DIRECTORY, split_into_sheets, write_raster

COLUMN_COUNT, ROW_COUNT, SHEET_SIZE = 50, 40, 1000
TOLERANCE_PX = 10


def split_and_merge(segmenter, pixels, work_directory, sheets_per_side, overlap, **georeferencing):
    split_into_sheets(pixels, work_directory / "scans", sheets_per_side, overlap, **georeferencing)
    mapsam_edge.infer(
        segmenter, work_directory / "scans", work_directory / "results", vectors="lines"
    )
    result = mapsam_edge.merge(work_directory / "results", work_directory / "merged.gpkg")
    lines = shapely.from_wkb(pyogrio.raw.read(result.path, layer=segmenter.feature)[2])
    return result.layers[0], shapely.multilinestrings(lines)


def find_border_crossings(lines, size_px, sheets_per_side, transform):
    offsets = np.linspace(0, size_px, sheets_per_side + 1).astype(int)[1:-1]
    borders = [[(x, 0), (x, size_px)] for x in offsets] + [[(0, y), (size_px, y)] for y in offsets]
    borders = [[transform @ point for point in border] for border in borders]
    return shapely.get_parts(shapely.intersection(lines, shapely.multilinestrings(borders)))


def compare_with_unsplit(engine, work_directory, reuse_predictions):
    """`reuse_predictions` splits the unsplit sheet's predictions, to isolate merge errors."""
    segmenter = mapsam_edge.Segmenter(engine)
    with rasterio.open(DATA_DIRECTORY / "georeferenced/dufour.tif") as dataset:
        size_px, transform = min(dataset.shape), dataset.transform
        georeferencing = {"transform": transform, "crs": dataset.crs}
        pixels = dataset.read().transpose(1, 2, 0)[:size_px, :size_px]
    if reuse_predictions:
        pixels = predict_image(segmenter.predictor, pixels[..., :3]).repeat(3, 2)
        backend = segmenter.predictor.backend
        backend.run = lambda inputs, _: {"probabilities": inputs["tiles"][..., 0]}
    expected, expected_lines = split_and_merge(
        segmenter, pixels, work_directory / "unsplit", 1, 0, **georeferencing
    )
    tolerance = TOLERANCE_PX * transform.a
    print_row("Parts", "Overlap", "Crossings", "Joined", "Length", "Components")
    print_row(1, 0, "", "", f"{expected.size:.0f} m", expected.pieces)
    for sheets_per_side, overlap in ((2, 0), (3, 0), (2, 50), (3, 50)):
        case_directory = work_directory / f"{sheets_per_side}-{overlap}"
        actual, lines = split_and_merge(
            segmenter, pixels, case_directory, sheets_per_side, overlap, **georeferencing
        )
        crossings = find_border_crossings(expected_lines, size_px, sheets_per_side, transform)
        boundaries = shapely.boundary(shapely.get_parts(shapely.line_merge(lines)))
        nodes, degrees = np.unique(shapely.get_coordinates(boundaries), axis=0, return_counts=True)
        has_dangle = shapely.dwithin(shapely.multipoints(nodes[degrees == 1]), crossings, tolerance)
        joined_count = np.count_nonzero(shapely.dwithin(lines, crossings, tolerance) & ~has_dangle)
        length_change = f"{actual.size / expected.size - 1:+.1%}"
        metrics = len(crossings), joined_count, length_change, actual.pieces
        print_row(sheets_per_side**2, overlap, *metrics)


def infer_large_collection(engine, work_directory):
    """Adjacent sheets are mirror images, so that roads continue across their borders."""
    pixels, scan_directory = build_mosaic(SHEET_SIZE, SHEET_SIZE), work_directory / "scans"
    for row, column in np.ndindex(ROW_COUNT, COLUMN_COUNT):
        offset = Affine.translation(SHEET_SIZE * column, SHEET_SIZE * row)
        profile = GEOREFERENCING | {"transform": GEOREFERENCING["transform"] @ offset}
        sheet_pixels = pixels[:: (-1) ** row, :: (-1) ** column]
        write_raster(scan_directory / f"{row}-{column}.tif", sheet_pixels, **profile)
    mapsam_edge.infer(
        engine, scan_directory, work_directory / "results", vectors="auto", previews=False
    )


def time_merge(work_directory):
    start_time = time.perf_counter()
    result = mapsam_edge.merge(Path(work_directory, "results"), Path(work_directory, "merged.gpkg"))
    return time.perf_counter() - start_time, result.layers[0].shapes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        for reuse_predictions in (True, False):
            case_directory = Path(work_directory, str(reuse_predictions))
            compare_with_unsplit(sys.argv[1], case_directory, reuse_predictions)
        infer_large_collection(sys.argv[1], Path(work_directory))
        (elapsed_seconds, line_count), memory_mb = run_in_subprocess(
            "merging", "time_merge", work_directory
        )
        size_columns = f"{ROW_COUNT * COLUMN_COUNT:,} sheets", f"{line_count:,} geometries"
        print_row(*size_columns, f"{elapsed_seconds:.1f} s", f"{memory_mb} MB")
