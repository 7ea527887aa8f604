"""Benchmark utilities. Run each benchmark from the repository's root, with nothing else running."""

import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from mapsam_export.synthetic_map import draw_map
from tests.helpers import CLI_COMMAND, DATA_DIRECTORY

warnings.filterwarnings("ignore", "Dataset has no geotransform")


def print_row(*cells):
    """Print one row of a Markdown table."""
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_command(*arguments):
    """Return a command's duration in seconds, and the start of its last output line."""
    start_time = time.perf_counter()
    output = subprocess.check_output([*CLI_COMMAND, *arguments], text=True)
    return time.perf_counter() - start_time, output.splitlines()[-1].split(". Open")[0][:50]


def build_mosaic(height, width, data_subdirectory="dufour-roads/test"):
    """Tile the scans in `data_subdirectory`, or a synthetic map if the reference data is absent."""
    paths = sorted((DATA_DIRECTORY / data_subdirectory).glob("*.jp*g"))
    scans = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    scans = scans or [draw_map(900, 900, 3)[0]]
    row_count = min(len(scan) for scan in scans)
    strip = np.concatenate([scan[:row_count] for scan in scans], 1)
    return strip[np.arange(height) % row_count].take(np.arange(width) % strip.shape[1], 1)


def get_peak_memory_mb():
    """Return this process's peak resident memory. Linux only."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def run_in_subprocess(module_name, function_name, *arguments):
    """Call a benchmark module's function; return its result and the peak memory in MB."""
    script = (
        f"import json, sys; from benchmarks import {module_name} as module, common; "
        f"print(json.dumps([module.{function_name}(*sys.argv[1:]), common.get_peak_memory_mb()]))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]))
