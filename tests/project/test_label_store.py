import json
import re
import sqlite3

import numpy as np
import pytest
import shapely

from mapsam_edge.labels.layouts import require_pairs
from mapsam_edge.labels.loader import read_labels
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.provenance import build_provenance, exclude_training_sheets
from mapsam_edge.project.geopackage import open_geopackage
from mapsam_edge.project.label_store import LabelStore, StaleEditError, create_label_store
from mapsam_edge.project.project import Feature, Project, ProjectSettings
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import GeometryType
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import Window
from tests.helpers import GEOTRANSFORM, write_raster

PIXELS = np.zeros((100, 120, 3), np.uint8)
ROADS = Feature("roads", GeometryType.LINES, line_width=4)
ROAD = shapely.LineString([(0, 30), (120, 30)])
WINDOW = Window(10, 20, 40, 50)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.save_settings(ProjectSettings("scans", features=(ROADS,)))
    create_label_store(project)
    return project


@pytest.fixture
def sheet(project):
    return open_sheet(write_raster(project.directory / "scans/a.tif", PIXELS))


@pytest.fixture
def store(project, sheet):
    """A store with one annotation region at `WINDOW`."""
    store = LabelStore(project)
    store.add_region(sheet, WINDOW, is_proposed=True)
    return store


def list_geometries(store):
    return [label.geometry for label in store.read_snapshot().geometries.get("a.tif", [])]


def test_project_settings_keep_stored_keys(project):
    stored_json = json.loads((project.directory / "project.json").read_text())
    assert stored_json["features"] == [{"name": "roads", "kind": "lines", "width": 4}]
    assert project.settings.features[0].geometry_type is GeometryType.LINES


def test_undo_edit_restores_rows_and_rejects_stale_edit(store, sheet):
    page = store.sync_page(sheet)
    insertion = store.apply_edit(page, [], [("roads", ROAD, None)])
    deletion = store.apply_edit(page, [("roads", insertion.added[0][1]["fid"])], [])
    assert list_geometries(store) == []
    with pytest.raises(StaleEditError):
        store.undo_edit(insertion)
    store.undo_edit(deletion)
    assert list_geometries(store) == [ROAD]


def test_apply_edit_rolls_back_on_stale_fid(store, sheet):
    page = store.sync_page(sheet)
    fid = store.apply_edit(page, [], [("roads", ROAD, None)]).added[0][1]["fid"]
    with pytest.raises(StaleEditError):
        store.apply_edit(page, [("roads", fid), ("roads", fid + 1)], [])
    assert list_geometries(store) == [ROAD]


def test_sync_page_keeps_pixel_coordinates_after_georeferencing(project, store, sheet):
    store.apply_edit(store.sync_page(sheet), [], [("roads", ROAD, None)])
    path = write_raster(sheet.source.path, PIXELS, crs="EPSG:21781", transform=GEOTRANSFORM)
    assert store.sync_page(open_sheet(path)).layer_suffix == " (2)"
    assert list_geometries(store) == [ROAD]
    assert [region.window for region in store.read_snapshot().regions] == [WINDOW]
    with open_geopackage(project.labels_path) as package:
        (row,) = package.read_rows("roads (2)")
    assert row["geom"].coords[0] == GEOTRANSFORM @ (0, 30)


@pytest.mark.parametrize(
    "feature",
    [
        *(Feature(name, GeometryType.LINES) for name in ("Squares", "gpkg_a", "a/b", "Roads")),
        Feature("roads", GeometryType.POLYGONS),
        Feature("paths", GeometryType.LINES, line_width=201),
    ],
)
def test_set_feature_rejects_invalid_feature_without_naming_cli_option(project, feature):
    with pytest.raises(InputError) as exc_info:
        LabelStore(project).set_feature(feature)
    assert "--" not in str(exc_info.value)
    assert project.settings.features == (ROADS,)


def test_provenance_excludes_only_overlapping_completed_regions(project, store, sheet):
    store.apply_edit(store.sync_page(sheet), [], [("roads", ROAD, None)])
    for window in (Window(49, 69, 20, 20), Window(10, 70, 20, 20)):
        store.add_region(sheet, window, is_proposed=False)
    for region in store.read_snapshot().regions:
        store.update_region(region, finished_for="roads")  # Stored column name
    sheets = read_labels(require_pairs(project.directory, "train", None), LabelOptions())
    assert sheets[0].merge_class_masks({"roads"}).sum() == ROADS.line_width * WINDOW.width
    assert [sheet.pair.is_training_only for sheet in sheets] == [False, True, True]
    assert exclude_training_sheets(sheets, build_provenance(sheets[:1])) == sheets[2:]


@pytest.mark.parametrize(
    ("kwargs", "expected_options"),
    [
        ({"area_layer": "area"}, ["--area-layer"]),
        ({"area": "area.gpkg"}, ["--area"]),
        ({"line_width": 5}, ["--line-width"]),
        ({"area": "area.gpkg", "line_width": 5}, ["--area", "--line-width"]),
    ],
)
def test_project_option_error_names_only_passed_options(project, store, kwargs, expected_options):
    (region,) = store.read_snapshot().regions
    store.update_region(region, finished_for="roads")  # Stored column name
    options = LabelOptions(labels=project.directory, **kwargs)
    with pytest.raises(InputError) as exc_info:
        read_labels(require_pairs(project.directory / "scans", "train", options.labels), options)
    assert re.findall(r" (--[a-z-]+)", str(exc_info.value)) == expected_options


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_open_geopackage_passes_no_deprecated_positional_arguments(project):
    """Python 3.13 deprecated, and 3.15 removed, a positional `timeout` in `sqlite3.connect`."""
    with open_geopackage(project.labels_path) as package:
        assert list(package.modification_times) == ["sheets"]


def test_open_geopackage_rejects_corrupt_file(project):
    project.labels_path.write_bytes(b"corrupt" * 200)
    with pytest.raises(InputError, match=r"labels\.gpkg") as exc_info:
        LabelStore(project).read_snapshot()
    assert isinstance(exc_info.value.__cause__, sqlite3.DatabaseError)
