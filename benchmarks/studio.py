"""The studio's latencies and memory use, measured in Chromium.

python -m benchmarks.studio
"""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from benchmarks.collection import create_hard_links
from benchmarks.common import build_mosaic, measure_seconds, print_row
from benchmarks.sheets import write_repeated_strip
from mapsam_runtime.model import GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.layer import vectorise_array
from tests.helpers import DATA_DIRECTORY
from tests.web.studio.drivers import StudioClient, open_chromium, run_studio_command

SHEET_SIZE, SHEET_COUNT, REGION_SIZE = 22_360, 40_000, 320
SET_VIEW_SCRIPT = "map.setView([argument[1], argument[0]], argument[2], { animate: false });"
PAN_SCRIPT = f"""
    const scanLayer = Object.values(map._layers).find((layer) => layer._url);
    const startTime = performance.now();
    await new Promise((resolve) => {{
        scanLayer.once("load", resolve);
        {SET_VIEW_SCRIPT}
    }});
    await new Promise(requestAnimationFrame);
    return (performance.now() - startTime) / 1000;"""


def read_memory_mb(pid):
    """The proportional set size of the process and its descendants."""
    pss_kilobytes = Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
    children_paths = Path(f"/proc/{pid}/task").glob("*/children")
    child_pids = " ".join(path.read_text() for path in children_paths).split()
    return int(pss_kilobytes) // 1024 + sum(map(read_memory_mb, child_pids))


@contextlib.contextmanager
def monitor_memory(pid):
    samples_mb, stop_event = [], threading.Event()

    def sample_memory():
        while not stop_event.wait(1):
            with contextlib.suppress(OSError, IndexError):
                samples_mb.append(read_memory_mb(pid))

    threading.Thread(target=sample_memory, daemon=True).start()
    yield samples_mb
    stop_event.set()


def write_large_sheet(path):
    """Tile a real labelled scan. Return its road geometries, and three of their vertices."""
    scan_path = min((DATA_DIRECTORY / "dufour-roads/train").glob("*.jp*g"))
    label_path = next(DATA_DIRECTORY.glob(f"dufour-roads/annotation/train/{scan_path.stem}.*"))
    label_mask = np.asarray(Image.open(label_path).convert("L"))
    pixels = np.asarray(Image.open(scan_path).convert("RGB"))
    write_repeated_strip(path, pixels.take(np.arange(SHEET_SIZE), 1, mode="wrap"), SHEET_SIZE)
    roads = vectorise_array(label_mask, GeometryType.LINES, None, Postprocessing()).geometries
    points = shapely.get_coordinates(roads)
    return roads, points[np.linspace(0, len(points) - 1, 5).astype(int)[1:-1]]


def measure_training_latency(browser, client, roads, centres):
    finished_urls, sheet_route = [], client.find_sheet_route("large")
    browser.page.on("requestfinished", lambda request: finished_urls.append(request.url))
    for region_count, centre in enumerate(centres.tolist(), 1):
        browser.evaluate_script(SET_VIEW_SCRIPT, [*centre, 0])
        region_route = client.add_region(sheet_route, centre, REGION_SIZE)
        for road in roads if region_count == 1 else []:
            client.add_geometry(region_route, "roads", list(road.coords))
        time.sleep(5)  # The minimum time in which a user labels a region

        start_time, model_info = time.perf_counter(), {}
        client.complete_region(region_route)
        while model_info.get("train_region_count") != region_count:
            browser.page.wait_for_timeout(200)
            model_info = client.get_state()["incremental_model"] or {}
        while not any(model_info["version"] in url for url in finished_urls):
            browser.page.wait_for_timeout(50)
        browser.wait_for_overlay(1)
        elapsed_seconds = time.perf_counter() - start_time
        print_row(f"From completing region {region_count} to its overlay: seconds", elapsed_seconds)


def measure_large_sheet(work_directory):
    roads, centres = write_large_sheet(work_directory / "large.tif")
    with (
        run_studio_command(work_directory / "large.tif", cwd=work_directory) as studio,
        monitor_memory(studio.pid) as samples_mb,
        open_chromium(studio.base_url) as browser,
    ):
        sheet_caption = browser.page.locator("#sheet-name", has_text="large")
        elapsed_seconds = measure_seconds(sheet_caption.wait_for)
        print_row("Opening 500 megapixels: seconds", elapsed_seconds)
        client = StudioClient(studio.base_url)
        client.add_feature("roads", "lines", line_width=11)
        measure_training_latency(browser, client, roads, centres)
        rng, durations = np.random.default_rng(0), []
        for zoom in [0, -1, 0, -2, 0, -3] * 5:
            centre = rng.uniform(2000, SHEET_SIZE - 2000, 2)
            durations.append(browser.evaluate_script(PAN_SCRIPT, [*centre, zoom]))
            time.sleep(0.3)
        row_title = f"Loading a new viewport, trainer {client.get_state()['trainer']['state']}"
        print_row(f"{row_title}: median and maximum seconds", np.median(durations), max(durations))
        print_row("The studio's processes: peak MB", max(samples_mb))


def measure_large_collection(work_directory):
    Image.fromarray(build_mosaic(224, 224)).save(work_directory / "tile.png")
    scan_directory = create_hard_links(
        work_directory / "tile.png", work_directory / "scans", SHEET_COUNT
    )
    start_time = time.perf_counter()
    with run_studio_command(scan_directory, cwd=work_directory) as studio:
        assert StudioClient(studio.base_url).call_api("GET", "sheets")["total_count"] == SHEET_COUNT
        elapsed_seconds = time.perf_counter() - start_time
        print_row(f"From start-up to listing {SHEET_COUNT:,} sheets: seconds", elapsed_seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_large_collection(Path(temporary_directory))
        measure_large_sheet(Path(temporary_directory))
