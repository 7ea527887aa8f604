"""End-to-end checks of an inference-only installation. `.ci/windows` runs them under Wine."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
import urllib3
from PIL import Image

import mapsam_edge
from mapsam_runtime.errors import AccessError

EXTENDED_PATH_PREFIX = "\\\\?\\"


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    assert os.name == "nt"
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parents[1] / "released/version-1.zip", directory)
    os.environ["MAPSAM_EDGE_CACHE"] = str(directory / "cache")
    return directory / "red.mapsam"


def write_scan(path, bar_width):
    pixels = np.full((100, 400, 3), 200, np.uint8)
    pixels[40:50, :bar_width] = (220, 20, 20)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def measure_bar_width(mask_path):
    with Image.open(mask_path) as image:
        return image.getbbox()[2] // 4 * 4  # The fake network's prediction is up to 2 px wider.


def start_inference(bundle, *arguments):
    command = [sys.executable, "-m", "mapsam_edge", "infer", "--engine", bundle, *arguments]
    stream_options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }
    return subprocess.Popen(command, **stream_options)


def wait_for_stdout(process):
    stdout, stderr = process.communicate(timeout=200)
    assert (process.returncode, stderr) == (0, b"")
    return stdout


def test_install_has_executable_and_no_pytorch():
    with pytest.raises(ImportError):
        __import__("torch")
    executable = Path(sys.prefix, "Scripts", "mapsam-edge.exe")
    assert b"infer" in subprocess.check_output([executable, "--help"], stdin=subprocess.DEVNULL)


def test_infer_resumes_and_reports_unicode_path(bundle, tmp_path):
    write_scan(tmp_path / "in" / "!Łódź" / "Zürich 地図.tif", 100)
    arguments = [tmp_path / "in", "-o", tmp_path / "out", "--vectors", "lines"]
    assert b"1 done, 0 skipped, 0 failed" in wait_for_stdout(start_inference(bundle, *arguments))
    result = json.loads(wait_for_stdout(start_inference(bundle, *arguments, "--json")))
    assert (result["status"], measure_bar_width(result["mask"])) == ("skipped", 100)
    assert result["totals"]["lines"] == 1
    assert mapsam_edge.report(tmp_path / "out").done == 1


def test_concurrent_runs_complete_killed_run(bundle, tmp_path):
    expected_widths = list(range(100, 340, 4))
    for width in expected_widths:
        write_scan(tmp_path / "in" / f"{width}.png", width)
    arguments = [tmp_path / "in", "-o", tmp_path / "out", "--json"]
    with start_inference(bundle, *arguments) as killed_process:
        killed_process.stdout.readline()
        killed_process.kill()
    for process in [start_inference(bundle, *arguments) for _ in range(2)]:
        results = [json.loads(line) for line in wait_for_stdout(process).splitlines()]
        assert [measure_bar_width(result["mask"]) for result in results] == expected_widths
    assert all(name.split(".")[0].isdigit() for name in os.listdir(tmp_path / "out"))


def test_watch_keeps_results_of_reused_name(bundle, tmp_path):
    (tmp_path / "in").mkdir()
    arguments = ["--watch", tmp_path / "in", "-o", tmp_path / "out", "--settle", "0.3", "--json"]
    with start_inference(bundle, *arguments) as process:
        watchdog = threading.Timer(200, process.kill)
        watchdog.start()
        mask_paths = []
        for width in (100, 120):
            write_scan(tmp_path / "in/scan.tif", width)
            mask_paths.append(json.loads(process.stdout.readline())["mask"])
        watchdog.cancel()
        process.kill()
    assert list(map(measure_bar_width, mask_paths)) == [100, 120]


def test_segment_fails_while_result_file_is_open(bundle, tmp_path):
    sheet, segmenter = write_scan(tmp_path / "a.tif", 100), mapsam_edge.Segmenter(bundle)
    mask_path = segmenter.segment(sheet, tmp_path / "out").mask
    write_scan(sheet, 120)
    with mask_path.open("rb"), pytest.raises(AccessError, match="close any program"):
        segmenter.segment(sheet, tmp_path / "out")
    assert measure_bar_width(mask_path) == 100 and mapsam_edge.report(tmp_path / "out").done == 0
    assert measure_bar_width(segmenter.segment(sheet, tmp_path / "out").mask) == 120


def test_lock_retries_transient_permission_error(bundle, tmp_path, monkeypatch):
    """Windows denies access to a lock file while another process is deleting it."""
    attempt_times, original_open = [], os.open

    def open_or_deny(path, *arguments):
        if str(path).endswith(".lock"):
            attempt_times.append(time.monotonic())
            if attempt_times[-1] < attempt_times[0] + 0.2:
                raise PermissionError(13, "Access is denied")
        return original_open(path, *arguments)

    segmenter = mapsam_edge.Segmenter(bundle)
    monkeypatch.setattr(os, "open", open_or_deny)
    assert segmenter.segment(write_scan(tmp_path / "a.tif", 100), tmp_path / "out").status == "done"


def test_infer_supports_paths_over_260_characters(bundle, tmp_path):
    subdirectory = Path(*["a directory with a very long name here"] * 8)
    write_scan(Path(f"{EXTENDED_PATH_PREFIX}{tmp_path / 'in' / subdirectory / 'a.tif'}"), 100)
    for expected_status in ("done", "skipped"):
        (result,) = mapsam_edge.infer(bundle, tmp_path / "in", tmp_path / "out", vectors="lines")
        assert (result.status, result.error) == (expected_status, None)
    # Wine opens the path without the prefix too, but Windows does not.
    assert str(result.mask).startswith(EXTENDED_PATH_PREFIX)
    assert measure_bar_width(result.mask) == 100
    assert mapsam_edge.report(tmp_path / "out").done == 1


@contextlib.contextmanager
def run_server_command(*arguments):
    """Start a server, yield a function that sends it a request, and kill the server on exit."""
    command = [sys.executable, "-m", "mapsam_edge", *arguments, "--port", "0"]
    stream_options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    with subprocess.Popen(command, **stream_options, text=True) as server:
        try:
            tokens = (token for line in server.stdout for token in line.split())
            base_url = next(token for token in tokens if token.startswith("http://"))

            def send_request(method, route, **request_options):
                response = urllib3.request(method, base_url + route, **request_options, timeout=100)
                assert response.status == 200, response.data
                return response

            yield send_request
        finally:
            server.kill()


@pytest.mark.review
def test_serve_predicts_tile(bundle, tmp_path):
    body = write_scan(tmp_path / "a.png", 100).read_bytes()
    with run_server_command("serve", "--engine", bundle) as send_request:
        response = send_request("POST", "predict", body=body)
    assert np.count_nonzero(np.array(Image.open(io.BytesIO(response.data)))[45] > 127) // 4 == 25


@pytest.mark.review
def test_studio_correction_is_merged_into_layer(bundle, tmp_path):
    write_scan(tmp_path / "in/Łódź.tif", 100)
    mapsam_edge.infer(bundle, tmp_path / "in", tmp_path / "out", vectors="polygons")
    polygon = {"feature": "red", "rings": [[[280, 20], [320, 20], [320, 80], [280, 80]]]}
    arguments = ["studio", tmp_path / "out", "--project", tmp_path / "project", "--no-browser"]
    with run_server_command(*arguments) as send_request:
        assert "javascript" in send_request("GET", "main.js").headers["content-type"]
        sheet_id = send_request("GET", "api/review").json()["rows"][0]["sheet_id"]
        sheet_route = f"api/sheets/{sheet_id}/1"
        tile_data = send_request("GET", f"{sheet_route}/tiles/0/0/0").data
        assert Image.open(io.BytesIO(tile_data)).width >= 400
        region = {"centre": [300, 50], "size": 100}
        region_id = send_request("POST", f"{sheet_route}/regions", json=region).json()["region_id"]
        send_request("POST", f"{sheet_route}/regions/{region_id}/edit", json={"add": [polygon]})
        send_request("POST", f"{sheet_route}/regions/{region_id}/complete")
        send_request("POST", "api/tasks/merge", json={})
        send_request("DELETE", "api/tasks")  # Cancels the task while its process is starting.
        send_request("POST", "api/tasks/merge", json={})
        while (task := send_request("GET", "api/state").json()["task"])["state"] == "running":
            time.sleep(0.2)
        assert task["state"] == "completed", task
        archive_data = send_request("GET", "api/downloads/by_sheet").data
    with zipfile.ZipFile(io.BytesIO(archive_data)) as archive:
        layer_path = archive.extract("Łódź.tif.red.polygons.gpkg", tmp_path)
    areas = shapely.area(shapely.from_wkb(pyogrio.raw.read(layer_path, layer="red")[2]))
    assert len(areas) == 2 and max(areas) == pytest.approx(40 * 60, rel=0.05)
