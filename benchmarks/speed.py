"""Tiles, sheets and start-up compared with the baselines.

python -m benchmarks.speed roads.mapsam [other.mapsam ...]

If geoai and NNCF are installed, they are timed too.
"""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import mapsam_edge
from benchmarks import peers
from benchmarks.baseline import build_reference_encoder, convert_to_images
from benchmarks.common import (
    build_mosaic,
    measure_seconds,
    print_row,
    run_in_subprocess,
    time_command,
)
from mapsam_edge.inference.diagnostics import measure_median_seconds
from mapsam_edge.models.pretrained import load_base
from mapsam_export.onnx_export import suppress_exporter_warnings
from mapsam_runtime.errors import BackendError
from tests.helpers import CLI_COMMAND, write_raster

BASELINE = "SAM's encoder alone, OpenVINO defaults"
HAS_PEERS = all(map(importlib.util.find_spec, ("geoai", "nncf")))
FIRST_TILE_SCRIPT = """
import numpy, sys, mapsam_edge
mapsam_edge.Segmenter(sys.argv[1]).predict(numpy.zeros((1, 224, 224, 3), "uint8"))
"""


def build_runners(bundle_paths, tile, work_directory):
    import onnxruntime
    import openvino

    encoder, image = build_reference_encoder(load_base()), convert_to_images(tile)
    onnx_path = work_directory / "sam.onnx"
    with suppress_exporter_warnings():
        torch.onnx.export(encoder, (image,), onnx_path, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
    compiled_model = openvino.compile_model(onnx_path, "CPU")
    runners = {
        "SAM's encoder alone, PyTorch": lambda: encoder(image),
        "SAM's encoder alone, ONNX Runtime": lambda: session.run(None, {"x": image.numpy()}),
        BASELINE: lambda: compiled_model(image.numpy()),
    }
    backends = [("onnxruntime", "fp32"), *product(["openvino"], ["fp32", "bf16", "int8"])]
    for bundle_path in bundle_paths:
        for backend, precision in backends if bundle_path == bundle_paths[0] else backends[2:]:
            try:
                segmenter = mapsam_edge.Segmenter(bundle_path, backend, precision)
            except BackendError:
                continue
            row_label = f"{bundle_path.name}, whole tile, {backend} {precision}"
            runners[row_label] = partial(segmenter.predict, tile)
    runners = {row_label: (runner, 1) for row_label, runner in runners.items()}
    return runners | (peers.build_tile_runners(onnx_path, image) if HAS_PEERS else {})


def time_tiles(bundle_paths, work_directory):
    """Interleave the runners, so that changes in machine load affect them equally."""
    runners = build_runners(bundle_paths, build_mosaic(224, 224)[None], work_directory)
    rounds = [
        {
            row_label: measure_median_seconds(runner, 3) / tile_count
            for row_label, (runner, tile_count) in runners.items()
        }
        for _ in range(3)
    ]
    medians = {
        row_label: statistics.median(row[row_label] for row in rounds) for row_label in runners
    }
    print_row("One tile", "Seconds", "Times the baseline's speed")
    for row_label, duration in medians.items():
        print_row(row_label, duration, medians[BASELINE] / duration)
    return medians[BASELINE]


def time_segmentation(segmenter, sheet_path, output_directory, run_count, **options):
    """Return the median duration of `run_count` runs, each with a new output directory."""
    run_once = partial(segmenter.segment, sheet_path, **options)
    runs = (partial(run_once, output_directory / str(index)) for index in range(run_count))
    return statistics.median(map(measure_seconds, runs))


def time_sheets(bundle_path, baseline_tile_seconds, work_directory):
    segmenter, output_root = mapsam_edge.Segmenter(bundle_path), work_directory / bundle_path.stem
    is_thin = not segmenter.model.tiles.is_fixed
    height, width = (4800, 7000) if is_thin else (1376, 1568)
    sheet_path = write_raster(work_directory / "sheet.tif", build_mosaic(height, width))
    warm_up_path = write_raster(work_directory / "warm-up.tif", build_mosaic(224, 224))
    segmenter.segment(warm_up_path, output_root / "warm-up")
    duration = time_segmentation(segmenter, sheet_path, output_root / "masks", 7 if is_thin else 3)
    speedup = baseline_tile_seconds * height * width / 224**2 / duration
    row_label = f"{bundle_path.name}, {width} x {height} file to results"
    print_row(row_label, duration, f"{speedup:.3g} times the baseline's area")
    if is_thin:
        geometry_type = "auto" if segmenter.model.geometry_stats else "lines"
        arguments = segmenter, sheet_path, output_root / "vectors", 5
        vector_seconds = time_segmentation(*arguments, vectors=geometry_type)
        overhead = f"{vector_seconds / duration - 1:+.0%}"
        print_row(f"The same with {geometry_type} vectors", vector_seconds, overhead)
        arguments = "infer", "--engine", bundle_path, sheet_path, "-o", output_root / "command"
        print_row("The same as a command", time_command(*arguments)[0], "")
    else:
        pixels = build_mosaic(height, width)
        origins = product(range(0, 1153, 192), range(0, 1345, 192))
        tiles = np.stack([pixels[y : y + 224, x : x + 224] for y, x in origins])
        network_seconds = measure_seconds(lambda: segmenter.predict(tiles))
        overhead = f"the sheet takes {duration / network_seconds - 1:+.1%}"
        print_row(f"Its {len(tiles)} tiles alone", network_seconds, overhead)
    command = [sys.executable, "-c", FIRST_TILE_SCRIPT, bundle_path]
    startup_seconds = measure_median_seconds(lambda: subprocess.run(command, check=True), 3)
    arguments = bundle_path, warm_up_path, output_root / "memory"
    _, peak_memory_mb = run_in_subprocess("sheets", "segment_sheet", *arguments)
    print_row("Warm start to the first tile", startup_seconds, f"{peak_memory_mb} MB")


if __name__ == "__main__":
    bundle_paths = [Path(argument) for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        seconds_per_tile = time_tiles(bundle_paths, Path(temporary_directory))
        if HAS_PEERS:
            seconds_per_pixel = peers.time_geoai(Path(temporary_directory))
            speedup = seconds_per_tile / 224**2 / seconds_per_pixel
            speedup_text = f"{speedup:.3g} times the baseline's area"
            print_row("geoai, scaled to 7000 x 4800", seconds_per_pixel * 7000 * 4800, speedup_text)
        for bundle_path in bundle_paths:
            time_sheets(bundle_path, seconds_per_tile, Path(temporary_directory))
    help_seconds = measure_median_seconds(lambda: subprocess.check_output([*CLI_COMMAND, "--help"]))
    print_row("--help", help_seconds, "")
