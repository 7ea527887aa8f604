"""An error fails only one sheet, page or feature, and is reported with its root cause."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyogrio
import pytest
import tifffile
from rasterio.control import GroundControlPoint

from mapsam_edge import Segmenter, infer, report
from mapsam_runtime.errors import AccessError, BackendError, OutOfGpuMemoryError, SheetError
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.sheets.colour import ColourConverter
from mapsam_runtime.sheets.file_source import CorruptImageError
from tests.helpers import (
    draw_sheet,
    get_statuses,
    read_mask,
    run_cli,
    run_watch,
    wait_until,
    write_raster,
    write_sheets,
)


def test_infer_and_watch_continue_after_symlink_loop(red_segmenter, tmp_path):
    write_sheets(tmp_path / "in", 1)
    for file_name in ("loop", "loop.tif"):
        (tmp_path / "in" / file_name).symlink_to(file_name)
    valid_result, loop_result = infer(red_segmenter, tmp_path / "in", tmp_path / "out")
    assert valid_result.status == "done" and "symbolic links" in loop_result.error
    with run_watch(red_segmenter, tmp_path / "in", tmp_path / "watched") as results:
        wait_until(lambda: len(results) == 2)
    assert get_statuses(results) == ["done", "failed"]


def test_infer_never_opens_named_pipe(red_bundle, tmp_path):
    """The pipes are a sheet and three sidecars. A subprocess allows a timeout if one is opened."""
    write_sheets(tmp_path / "in", 4)
    pipe_names = ["0.tif.aux.xml", "1.tfw", "2.tif.msk", "pipe.tif"]
    for file_name in pipe_names:
        os.mkfifo(tmp_path / "in" / file_name)
    arguments = "infer", "--engine", red_bundle, "in", "-o", "out", "--json"
    process = run_cli(*arguments, cwd=tmp_path, timeout=120)
    results = sorted(map(json.loads, process.stdout.splitlines()), key=lambda row: row["input"])
    assert process.returncode == 1
    assert [result["status"] for result in results] == [*["failed"] * 3, "done", "failed"]
    errors = [result["error"] for result in results if "error" in result]
    for file_name, error in zip(pipe_names, errors, strict=True):
        assert file_name in error


@pytest.mark.parametrize("content", [b"pass", b"\0" * 6, b"\xff" * 100])
def test_segmenter_rebuilds_corrupt_cache(red_bundle, tmp_path, monkeypatch, content):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path))
    expected = Segmenter(red_bundle).precision
    cache_paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in cache_paths:
        path.write_bytes(content)
    assert cache_paths and Segmenter(red_bundle).precision == expected


def test_infer_names_corrupt_page_and_continues(red_segmenter, tmp_path):
    path = tmp_path / "a.tif"
    for seed in range(3):
        pixels = draw_sheet(seed=seed)[0]
        tifffile.imwrite(path, pixels, append=True, metadata=None, compression="zlib")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[1].dataoffsets[0])
        file.write(b"\xff" * 200)
    results = infer(red_segmenter, path, tmp_path / "out")
    actual = [(result.page, result.status) for result in results]
    assert actual == [(1, "done"), (2, "failed"), (3, "done")]
    assert isinstance(results[1].exception, CorruptImageError) and not results[1].may_pass_later
    assert results[1].exception.path == f"{path}, page 2"


def test_infer_fails_only_feature_with_edited_mask(red_segmenter, blue_bundle, tmp_path):
    (sheet,), engines = write_sheets(tmp_path / "in", 1), [red_segmenter, blue_bundle]
    infer(engines, sheet, tmp_path / "out")[0].mask.write_bytes(b"corrections")
    write_raster(sheet, draw_sheet(120, 120, 5)[0])
    assert get_statuses(infer(engines, sheet, tmp_path / "out")) == ["failed", "done"]


@pytest.mark.parametrize(
    "file_name",
    [
        "!new/a!b.tif",
        "two\nlines/a\nb.tif",
        "a?b;c#d%20.tif",
        "x" * 230 + ".tif",
        "ü" * 125 + ".tif",
        os.fsdecode(b"Z\xfcrich/Gen\xe8ve.tif"),
    ],
    ids=["exclamation", "newline", "punctuation", "230 bytes", "254 bytes", "Latin-1"],
)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_infer_accepts_unusual_file_names(red_segmenter, tmp_path, file_name, is_in_place):
    (reference_sheet,) = write_sheets(tmp_path / "reference", 1)
    sheet = tmp_path / "in" / file_name
    sheet.parent.mkdir(parents=True)
    shutil.copy(reference_sheet, sheet)
    sheet.with_suffix(".tfw").write_text("2\n0\n0\n-2\n1001\n899\n")
    output_directory = sheet.parent if is_in_place else tmp_path / "out"
    options = {"vectors": "polygons", "probabilities": True}
    for expected_status in ("done", "skipped"):
        (result,) = infer(red_segmenter, tmp_path / "in", output_directory, **options)
        assert (result.status, result.error) == (expected_status, None)
    actual = read_mask(shutil.copy(result.mask, tmp_path / "mask.tif"))
    expected = read_mask(red_segmenter.segment(reference_sheet, tmp_path / "expected").mask)
    np.testing.assert_array_equal(actual, expected)
    layer = pyogrio.read_info(shutil.copy(result.vectors, tmp_path / "layer.gpkg"))
    assert layer["features"] and layer["total_bounds"][0] >= 1000
    assert report(output_directory).done == 1


def test_infer_reports_collinear_control_points(red_segmenter, tmp_path):
    control_points = [
        GroundControlPoint(offset, offset, 600_000 + offset, 200_000 - offset)
        for offset in (0, 50, 100)
    ]
    write_raster(tmp_path / "a.tif", draw_sheet()[0], gcps=control_points, crs="EPSG:21781")
    (result,) = infer(red_segmenter, tmp_path / "a.tif", tmp_path / "out", vectors="lines")
    assert type(result.exception) is SheetError and "control points" in result.error


def test_infer_reports_out_of_memory_as_retryable(red_segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(ColourConverter, "to_srgb", lambda *_: np.empty(2**60, np.uint8))
    (result,) = infer(red_segmenter, write_sheets(tmp_path, 1), tmp_path / "out")
    assert isinstance(result.exception, AccessError) and result.may_pass_later
    assert "memory" in result.error
    assert result.exception.__traceback__ is None and result.exception.__cause__ is None
    assert "exception" not in json.loads(result.to_json())


def test_segment_raises_original_error_class(red_segmenter, tmp_path, monkeypatch):
    def raise_out_of_gpu_memory(*_):
        raise OutOfGpuMemoryError

    monkeypatch.setattr(Predictor, "predict_raw", raise_out_of_gpu_memory)
    with pytest.raises(BackendError) as exc_info:
        red_segmenter.segment(write_sheets(tmp_path, 1)[0], tmp_path / "out")
    assert exc_info.type is OutOfGpuMemoryError


def test_infer_preserves_warning_filters_and_gdal_config(red_bundle, tmp_path):
    script = """
import os, sys, warnings
import openvino, pyogrio, rasterio, scipy.cluster.hierarchy, scipy.ndimage, skimage.morphology
from rasterio.env import get_gdal_config
def get_state():
    return list(warnings.filters), get_gdal_config("GDAL_CACHEMAX"), os.environ.get("JPEGMEM")
expected = get_state()
import mapsam_edge
mapsam_edge.infer(*sys.argv[1:], vectors="lines")
print(get_state() == expected)
"""
    arguments = [red_bundle, write_sheets(tmp_path, 1)[0], tmp_path / "out"]
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("True\n", "")
