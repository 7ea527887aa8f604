"""Label persistence across edits, external GIS changes, moved scans and crashes."""

import io
import shutil
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import ExifTags, Image

import mapsam_edge
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.models.incremental_model import ModelMetadata, save_incremental_model
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.project.geopackage import open_geopackage
from mapsam_edge.project.label_store import LabelStore
from mapsam_edge.project.project import Project
from mapsam_edge.training.dataset import load_dataset
from mapsam_edge.training.initialisation import initialise_thin
from mapsam_edge.training.project_dataset import ProjectDatasetLoader
from mapsam_edge.web.studio.tasks import run_train_task
from mapsam_edge.web.studio.tile_cache import TILE_SIZE
from mapsam_runtime.errors import InputError, MapSamError
from mapsam_runtime.model import Model
from mapsam_runtime.sheets.orientation import Orientation
from tests.helpers import GEOTRANSFORM, compute_iou, draw_sheet, write_raster
from tests.web.studio.drivers import (
    COMMAND_WITHOUT_TORCH,
    LINE_POINTS,
    POLYGON_RING,
    StudioClient,
    run_studio,
    run_studio_command,
)

pytestmark = pytest.mark.usefixtures("no_trainer")


def load_samples(project_directory):
    dataset = load_dataset([project_directory], None, Model((), TILE_SIZES), LabelOptions(), True)
    return dataset.train_samples


def append_row(project_directory, layer, geometry, **fields):
    """Add a geometry with GDAL, as a GIS would."""
    values = [np.array([value], object) for value in fields.values()]
    path, wkb = project_directory / "labels.gpkg", shapely.to_wkb([geometry])
    pyogrio.raw.write(
        path, wkb, values, list(fields), layer=layer, append=True, geometry_type=geometry.geom_type
    )


def read_roads(project_directory):
    """Return the metadata, fids, WKB geometries and field values of the layer."""
    return pyogrio.raw.read(project_directory / "labels.gpkg", layer="roads")


def test_dataset_has_only_completed_regions_and_their_features(project_directory):
    with run_studio(project_directory) as client:
        incomplete_route = client.add_region(client.find_sheet_route("georeferenced"), (300, 200))
        client.add_geometry(incomplete_route, "roads", [[280, 200], [320, 200]])
        client.add_feature("woods", "polygons")
        region_route = client.add_region(client.find_sheet_route("plain"), (300, 200))
        client.add_geometry(region_route, "woods", np.add(POLYGON_RING, (200, 100)).tolist())
        client.complete_region(region_route)
    old_sample, _, new_sample = load_samples(project_directory)  # Channels: blocks, roads, woods
    assert old_sample.label_valid_mask.all((0, 1)).tolist() == [True, True, False]
    assert new_sample.label_valid_mask.all()
    np.testing.assert_array_equal(old_sample.pixels, draw_sheet()[0][36:164, 36:164])
    assert old_sample.foreground.sum((0, 1)) == pytest.approx([2500, 690, 0], rel=0.03)
    assert old_sample.foreground[54:104, 14:64, 0].all()


def test_train_task_starts_from_multi_feature_incremental_model(project_directory, monkeypatch):
    project, network = Project(project_directory), ThinUNet(2)
    model = ProjectDatasetLoader(project).load_dataset(LabelStore(project).read_snapshot()).model
    metadata = ModelMetadata(model, "", 2, 5000, True, {})
    save_incremental_model(project.incremental_model_path, network.state_dict(), metadata)
    run_training = Mock(side_effect=EOFError)
    monkeypatch.setattr("mapsam_edge.training.incremental.run_training", run_training)
    with pytest.raises(EOFError):
        run_train_task(Mock(), project, 1)
    initial_state = initialise_thin(*run_training.call_args.args)
    assert initial_state.dataset.model.features == model.features == ("roads", "blocks")
    assert initial_state.trainer.network.head.weight.equal(network.head.weight)


def test_labels_are_georeferenced_and_gis_edits_reach_dataset(project_directory):
    metadata, _, geometries, _ = read_roads(project_directory)
    assert metadata["crs"] == "EPSG:21781"
    expected = [GEOTRANSFORM @ tuple(point) for point in LINE_POINTS]
    assert list(shapely.from_wkb(geometries[0]).coords) == expected

    initial_pixel_count = load_samples(project_directory)[0].foreground.sum()
    line = shapely.LineString([GEOTRANSFORM @ (120, 100), GEOTRANSFORM @ (120, 150)])
    append_row(project_directory, "roads", line)
    added_pixel_count = load_samples(project_directory)[0].foreground.sum() - initial_pixel_count
    assert added_pixel_count == pytest.approx(328, rel=0.05)

    append_row(project_directory, "roads", shapely.LineString([(0, 0), (1, 1)]), sheet="mistyped")
    with pytest.raises(MapSamError, match=r"row 3 .*roads"):
        load_samples(project_directory)


def test_edit_and_undo_preserve_user_defined_fields(project_directory):
    with closing(sqlite3.connect(project_directory / "labels.gpkg")) as database, database:
        database.execute("alter table roads add column remark text")
        database.execute("update roads set remark = 'paved'")
    with run_studio(project_directory) as client:
        sheet_route = client.find_sheet_route("georeferenced")
        region_route, expected = f"{sheet_route}/regions/1", client.get_geometries(sheet_route)
        client.add_geometry(region_route, "roads", [[40, 60], [150, 60]], replaced_id=1)
        erase_body = {"feature": "roads", "rings": [[[90, 0], [99, 0], [95, 99]]]}
        client.call_api("POST", f"{region_route}/erase", erase_body)
        assert read_roads(project_directory)[3][1].tolist() == ["paved"] * 2
        response = client.send_request("POST", f"{region_route}/edit", {"remove": [["roads", 1]]})
        assert response.status == 409 and len(client.get_geometries(sheet_route)) == 3
        for _ in range(2):
            client.call_api("POST", f"{region_route}/undo")
        assert client.get_geometries(sheet_route) == expected


@pytest.mark.parametrize("seed", range(3))
def test_undo_reverts_random_edits(project_directory, seed):
    rng = np.random.default_rng(seed)
    with run_studio(project_directory) as client:
        sheet_route = client.find_sheet_route(["georeferenced", "plain"][seed % 2])
        region_route, undo_states = f"{sheet_route}/regions/1", []
        for _ in range(12):
            geometry = {"feature": str(rng.choice(["roads", "blocks"]))}
            geometry["rings"] = [rng.uniform(40, 160, (5, 2)).tolist()]  # Most self-intersect.
            action, body = [("edit", {"add": [geometry]}), ("erase", geometry)][rng.integers(2)]
            previous_geometries = client.get_geometries(sheet_route)
            if client.send_request("POST", f"{region_route}/{action}", body).status == 200:
                undo_states.append(previous_geometries)
        assert len(undo_states) > 6
        for expected in reversed(undo_states):
            client.call_api("POST", f"{region_route}/undo")
            assert client.get_geometries(sheet_route) == expected


def test_labels_stay_aligned_with_moved_and_georeferenced_scan(project_directory, project_scans):
    expected = load_samples(project_directory)[1].label
    scan_path = project_scans.rename(project_scans.with_name("moved")) / "plain.tif"
    write_raster(scan_path, draw_sheet(seed=1)[0], crs="EPSG:21781", transform=GEOTRANSFORM)
    with run_studio(scan_path.parent, project_directory) as client:
        assert shapely.LineString(LINE_POINTS) in client.get_geometries(
            client.find_sheet_route("plain")
        )
    assert len(read_roads(project_directory)[2]) == 2
    np.testing.assert_array_equal(load_samples(project_directory)[1].label, expected)
    write_raster(scan_path, draw_sheet(seed=2)[0])
    with pytest.raises(MapSamError, match=r"plain\.tif: .*labelled"):
        load_samples(project_directory)


def test_missing_layer_is_not_treated_as_empty(project_directory):
    with open_geopackage(project_directory / "labels.gpkg", writable=True) as geopackage:
        geopackage.drop_table("roads")
    with run_studio(project_directory) as client:
        sheet_route = client.find_sheet_route("georeferenced")
        response = client.send_request("POST", f"{sheet_route}/regions/1/complete")
        assert response.status == 400
        assert client.get_state()["validation_errors"] == [response.json()["detail"]]
    with pytest.raises(MapSamError, match=r"labels\.gpkg.*roads"):
        load_samples(project_directory)


def test_feature_can_be_recreated_and_rescan_relabelled(project_directory, project_scans):
    write_raster(project_scans / "plain.tif", draw_sheet(500, 500)[0])
    with run_studio(project_directory) as client:
        sheet_route = client.find_sheet_route("plain")
        client.add_feature("Woods", "lines")
        body = {"centre": (0, 0), "size": 99}
        response = client.send_request("POST", f"{sheet_route}/regions", body)
        assert response.status == 400 and "plain.tif" in response.json()["detail"]
        client.call_api("DELETE", f"{sheet_route}/regions/1")
        region_route = client.add_region(sheet_route, (100, 100))
        client.call_api("DELETE", "features?feature_name=Woods")
        client.add_feature("woods", "polygons")
        client.add_geometry(region_route, "woods", POLYGON_RING)
        client.complete_region(region_route)
    assert load_samples(project_directory)[1].foreground.sum((0, 1)).tolist() == [0, 0, 2500]


@pytest.mark.parametrize("orientation_tag", [1, 3, 6, 7])
def test_exif_orientation_applies_to_tiles_and_labels(tmp_path, orientation_tag):
    oriented_pixels, exif = np.full((600, 900, 3), 200, np.uint8), Image.Exif()
    oriented_pixels[500:560, 700:780] = 0
    exif[ExifTags.Base.Orientation] = orientation_tag
    stored_pixels = Orientation(orientation_tag).to_stored(oriented_pixels)
    Image.fromarray(stored_pixels).save(tmp_path / "a.png", exif=exif)
    with run_studio(tmp_path / "a.png", tmp_path / "project") as client:
        sheet_route = client.find_sheet_route("a")
        left, top, right, bottom = map(int, client.call_api("GET", sheet_route)["bounds"])
        assert (right - left, bottom - top) == (900, 600)
        (column, x), (row, y) = divmod(left + 705, TILE_SIZE), divmod(top + 505, TILE_SIZE)
        response = client.send_request("GET", f"{sheet_route}/tiles/0/{column}/{row}")
        tile = Image.open(io.BytesIO(response.data))
        assert max(tile.getpixel((x, y))) < 30 < min(tile.getpixel((x - 15, y)))
        client.add_feature("black", "polygons")
        region_route = client.add_region(sheet_route, (left + 740, top + 530))
        outline = shapely.box(left + 700, top + 500, left + 780, top + 560)
        client.add_geometry(region_route, "black", list(outline.exterior.coords))
        client.complete_region(region_route)
    (sample,) = load_samples(tmp_path / "project")
    assert compute_iou(sample.foreground[..., 0], sample.pixels[..., 0] == 0) == 1


def test_project_is_locked_while_open_and_persists_after_kill(project_directory):
    with run_studio_command(project_directory, program=COMMAND_WITHOUT_TORCH) as process:
        client = StudioClient(process.base_url)
        assert client.get_state()["trainer"] == {"state": "unavailable"}
        sheet_route = client.find_sheet_route("plain")
        client.add_geometry(f"{sheet_route}/regions/1", "roads", [[50, 50], [60, 150]])
        with pytest.raises(InputError) as exc_info:
            mapsam_edge.studio(project_directory, port=0)
        assert exc_info.value.path == str(project_directory)
        process.kill()
        process.wait()
    with run_studio(project_directory) as client:
        assert len(client.get_geometries(sheet_route)) == 3


def test_studio_rejects_invalid_project_directories(project_directory, project_scans, tmp_path):
    other_scan_directory = shutil.copytree(project_scans, tmp_path / "other")
    for path, project_path, expected_pattern in (
        (project_scans, project_scans / "inside", "--project must be outside.*inside"),
        (other_scan_directory, project_directory, "project for .*scans.*--project"),
        (project_scans, other_scan_directory, "--project must be a new.*other"),
        (project_directory, tmp_path / "second", "omit --project"),
        (tmp_path / "missing", None, "missing"),
    ):
        with pytest.raises(MapSamError, match=expected_pattern):
            mapsam_edge.studio(path, project=project_path, port=0)


def test_api_rejects_invalid_feature_names_and_paths(project_directory):
    with run_studio(project_directory) as client:
        for feature_name in ("squares", "ROADS", 'a"; drop table roads', "<b>", "", "../x"):
            body = {"name": feature_name, "geometry_type": "lines"}
            assert client.send_request("PUT", "features", body).status == 400
        assert client.send_request("DELETE", "features?feature_name=roads").status == 400
        feature_names = [feature["name"] for feature in client.get_state()["features"]]
        assert feature_names == ["roads", "blocks"]
        for route in (
            "sheets/..%2F..%2Fetc/1",
            "sheets/0123/1",
            "../leaflet/..%2F..%2F__init__.py",
        ):
            assert client.send_request("GET", route).status in (400, 404)
