from pathlib import Path

import numpy as np
import pytest

from mapsam_edge.inputs.discovery import find_sheets
from mapsam_runtime.errors import InputError
from tests.helpers import write_raster

PIXELS = np.zeros((8, 8, 3), np.uint8)


def list_sheet_locations(inputs):
    return [(sheet.relative_directory, sheet.source.name) for sheet in find_sheets(inputs)]


def test_find_sheets_mirrors_directories_and_removes_duplicates(tmp_path):
    for name in ("east/a.tif", "west/1900/b.tif", "west/.hidden/c.tif", "west/@eaDir/d.tif"):
        write_raster(tmp_path / name, PIXELS)
    actual = list_sheet_locations([tmp_path / "east", tmp_path / "west", tmp_path / "east/a.tif"])
    assert actual == [("east", "a.tif"), ("west/1900", "b.tif")]
    assert list_sheet_locations(tmp_path / "east/*.tif") == [("", "a.tif")]


def test_find_sheets_reports_only_excluded_images(tmp_path):
    for name in ("a.tif", "a.tif.ovr", "b.scan"):
        write_raster(tmp_path / name, PIXELS)
    (tmp_path / "notes.txt").touch()
    excluded_names = []
    sheets = find_sheets(tmp_path, lambda uri, reason: excluded_names.append(Path(uri).name))
    assert [sheet.source.name for sheet in sheets] == ["a.tif"]
    assert excluded_names == ["b.scan"]


def test_find_sheets_rejects_directory_without_sheets(tmp_path):
    with pytest.raises(InputError) as exc_info:
        find_sheets(tmp_path)
    assert exc_info.value.path == str(tmp_path)
