"""Helpers shared by tests and benchmarks: reference data, a fake bundle and synthetic sheets."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine

REPOSITORY_ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = Path(
    os.environ.get("MAPSAM_EDGE_DATA", REPOSITORY_ROOT.parent / "shared" / "data")
)
CLI_COMMAND = [sys.executable, "-m", "mapsam_edge"]
GEOTRANSFORM = Affine(2, 0, 600_000, 0, -2, 200_000)


def export_fake_bundle(
    path,
    feature="red",
    channel=0,
    ppi=None,
    tile=64,
    metres_per_pixel=None,
    target=None,
    log_message=str,
):
    """Export a valid bundle whose network detects the colour `channel`, and return its path.

    The network also reads the pixel 1 up and 2 left. So its prediction depends on the tile's
    orientation and position, as a real network's does.
    """
    import torch

    from mapsam_export.bundle_writer import ExportableNetwork, write_bundle
    from mapsam_runtime.model import Model, Stage, TileSizes

    class FakeNetwork(torch.nn.Module):
        def forward(self, tiles):
            pixels = tiles.float()
            colour_score = pixels[..., channel] * 1.5 - pixels.sum(-1) * 0.5
            shifted_score = torch.nn.functional.pad(colour_score, (2, 0, 1, 0))[:, :-1, :-2]
            return ((0.6 * colour_score + 0.4 * shifted_score - 75) / 8).sigmoid()[:, None]

    model = Model((feature,), TileSizes.from_fixed_size(tile), ppi, metres_per_pixel)
    stages = [Stage("colour", ["tiles"], ["probabilities"], is_compute_heavy=True)]
    network = ExportableNetwork(model, stages, {"fp32": lambda: {"colour": FakeNetwork()}}, {})
    return write_bundle(network, Path(path), None, target, log_message).path


def draw_sheet(height=300, width=400, seed=0):
    """Return an image of red and blue blobs on a noisy background, and the mask of the red."""
    from scipy import ndimage

    rng = np.random.default_rng(seed)
    noise_field = ndimage.gaussian_filter(rng.normal(size=(height + 40, width + 40)), 12)
    noise_field = noise_field[20:-20, 20:-20] / noise_field.std()
    pixels = np.full((height, width, 3), (215, 205, 185))
    pixels[noise_field > 0.6], pixels[noise_field < -1.2] = (200, 50, 50), (50, 60, 200)
    return (pixels + rng.integers(-6, 7, pixels.shape)).astype(np.uint8), noise_field > 0.6


def draw_two_feature_sheet(seed, height=192, width=256):
    pixels, red_mask = draw_sheet(height, width, seed)
    return pixels, {"blue": pixels[..., 0] < 100, "red": red_mask}


def write_raster(path, pixels, driver="GTiff", **profile):
    """`pixels` has the shape (H, W) or (H, W, bands)."""
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    band_count, height, width = bands.shape
    with rasterio.open(
        path, "w", driver, width, height, band_count, dtype=bands.dtype, **profile
    ) as dataset:
        dataset.write(bands)
    return Path(path)


def split_into_sheets(
    pixels, directory, sheets_per_side, overlap=0, transform=GEOTRANSFORM, crs="EPSG:21781"
):
    """Write the square image `pixels` to `directory` as a grid of georeferenced sheets."""
    boundaries = np.linspace(0, len(pixels), sheets_per_side + 1).astype(int)
    for row, column in np.ndindex(sheets_per_side, sheets_per_side):
        top, left = (max(0, boundaries[index] - overlap) for index in (row, column))
        crop = pixels[top : boundaries[row + 1] + overlap, left : boundaries[column + 1] + overlap]
        sheet_transform = transform @ Affine.translation(left, top)
        write_raster(directory / f"{row}{column}.tif", crop, crs=crs, transform=sheet_transform)
    return directory


def read_mask(path):
    with rasterio.open(path) as dataset:
        return dataset.read(1) > 0


def read_pixels(path, **options):
    from mapsam_runtime.sheets.factory import open_sheet
    from mapsam_runtime.sheets.source import ReadOptions

    sheet = open_sheet(path, read_options=ReadOptions(**options))
    return np.concatenate([strip.pixels for strip in sheet.read_strips()])


def write_sheets(directory, sheet_count=3, size=120):
    return [
        write_raster(directory / f"{seed}.tif", draw_sheet(size, size, seed)[0])
        for seed in range(sheet_count)
    ]


def get_statuses(results):
    return [result.status for result in results]


def wait_until(predicate, timeout=90):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"predicate is still false after {timeout} s"
        time.sleep(0.005)


@contextlib.contextmanager
def run_watch(engine, input_directory, output_directory, **options):
    """Run `watch` in a thread, and yield the list that it appends its results to."""
    import mapsam_edge

    stop_event, results = threading.Event(), []
    options |= {"stop": stop_event, "settle": 0.1, "on_result": results.append}
    arguments = engine, input_directory, output_directory
    thread = threading.Thread(target=mapsam_edge.watch, args=arguments, kwargs=options, daemon=True)
    thread.start()
    try:
        yield results
    finally:
        stop_event.set()
        thread.join(30)
    assert not thread.is_alive()


@contextlib.contextmanager
def run_server(server_function, *arguments, **options):
    """Run `server_function` (`serve` or `studio`) in a thread, and yield its base URL."""
    stop_event, base_urls = threading.Event(), []
    options |= {"port": 0, "stop": stop_event, "on_ready": base_urls.append}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(server_function, *arguments, **options)
        try:
            wait_until(lambda: base_urls or future.done())
            yield base_urls[0] if base_urls else future.result()
        finally:
            stop_event.set()
        future.result()


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def run_cli(*arguments, **options):
    return subprocess.run(
        [*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def run_chromium(page_path, profile_directory, *options, fragment=""):
    """Open the file `page_path` in headless Chromium, and return Chromium's standard output."""
    executable = shutil.which("chromium")
    assert executable, "chromium is not on PATH"
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-quic"
    flags += " --disable-component-update --disable-sync"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [executable, *flags.split(), f"--user-data-dir={profile_directory}", *options]
    return subprocess.run(
        [*command, page_path.as_uri() + fragment], capture_output=True, text=True, timeout=120
    ).stdout
