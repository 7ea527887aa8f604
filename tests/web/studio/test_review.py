"""Reviewing and correcting the results of `infer`."""

import io
import shutil
import zipfile

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image

import mapsam_edge
from mapsam_runtime.errors import InputError, MapSamError
from tests.helpers import GEOTRANSFORM, list_files, write_raster
from tests.web.studio.drivers import (
    COMMAND_WITHOUT_TORCH,
    POLYGON_RING,
    StudioClient,
    run_studio,
    run_studio_command,
)


def read_overlay(client, sheet_route):
    response = client.send_request("GET", f"{sheet_route}/overlay/0/0/0?feature=red&source=results")
    return np.array(Image.open(io.BytesIO(response.data)))


def assert_region_is_corrected(path, pixel_transform):
    polygons = shapely.union_all(shapely.from_wkb(pyogrio.raw.read(path, layer="red")[2]))
    actual = shapely.affinity.affine_transform(polygons, pixel_transform) & shapely.box(
        38, 38, 162, 162
    )
    assert actual.equals(shapely.Polygon(POLYGON_RING))


@pytest.mark.parametrize("georeferencing", [{}, {"crs": "EPSG:21781", "transform": GEOTRANSFORM}])
def test_review_shows_closed_gaps_and_flags_labelled_windows(
    red_segmenter, tmp_path, georeferencing
):
    pixels = np.full((1024, 2560, 3), 200, np.uint8)
    pixels[96:106, :200] = pixels[96:106, 225:500] = 220, 20, 20
    for left in range(100, 2560, 256):
        pixels[600:640, left : left + 40] = 150, 75, 75  # Probability 0.5
    scan_directory = write_raster(tmp_path / "scans/a.tif", pixels, **georeferencing).parent
    mapsam_edge.infer(red_segmenter, scan_directory, tmp_path / "results", vectors="lines")
    with run_studio(tmp_path / "results", tmp_path / "project") as client:
        sheet_route = client.find_sheet_route("a.tif")
        windows = client.call_api("GET", f"{sheet_route}/uncertain-windows?feature=red")
        rows_in_gap = np.flatnonzero(read_overlay(client, sheet_route)[:, 212])
        assert len(rows_in_gap) == 2 and abs(rows_in_gap.mean() - 101) < 2

        centre = shapely.box(*windows[1]["bounds"]).centroid.coords[0]
        client.complete_region(client.add_region(sheet_route, centre, 256))
        windows = client.call_api("GET", f"{sheet_route}/uncertain-windows?feature=red")
        assert [window["is_labelled"] for window in windows[:3]] == [False, True, False]

        next((tmp_path / "results").glob("*.lines.gpkg")).write_bytes(b"corrupt")
        assert read_overlay(client, sheet_route)[101, 100]


def test_corrections_need_no_pytorch_and_persist_after_new_inference(
    project_scans, red_segmenter, tmp_path
):
    results_directory, pixel_transform = tmp_path / "results", (~GEOTRANSFORM).to_shapely()
    mapsam_edge.infer(red_segmenter, project_scans, results_directory, vectors="polygons")
    initial_filenames = list_files(results_directory)
    with run_studio_command("results", cwd=tmp_path, program=COMMAND_WITHOUT_TORCH) as process:
        client = StudioClient(process.base_url)
        for sheet_name in ("georeferenced", "plain"):
            region_route = client.add_region(client.find_sheet_route(sheet_name), (100, 100))
            assert client.call_api("GET", f"{region_route}/suggestions?source=results")
            client.add_geometry(region_route, "red", POLYGON_RING)
            client.complete_region(region_route)
        body = {"feature": "red", "review_status": "wrong"}
        client.call_api("PUT", f"{client.find_sheet_route('plain')}/review-status", body)
        assert client.run_task("merge")["state"] == "completed"
        archive = zipfile.ZipFile(io.BytesIO(client.send_request("GET", "downloads/by_sheet").data))
        assert client.send_request("POST", "tasks/infer", {}).status == 400
    assert set(list_files(results_directory)) - set(initial_filenames) == {"review.json"}
    report = mapsam_edge.report(results_directory)
    assert '"wrong"' in report.page.read_text("utf-8")
    assert report.table.read_text("utf-8").count(",wrong") == 1
    layer_path = archive.extract("plain.tif.red.polygons.gpkg", tmp_path)
    assert_region_is_corrected(layer_path, [1, 0, 0, -1, 0, 0])

    results = mapsam_edge.infer(red_segmenter, project_scans, results_directory, scale=0.8)
    assert {result.status for result in results} == {"done"}
    merge_result = mapsam_edge.merge(results_directory, tmp_path / "a.gpkg", vectors="polygons")
    assert_region_is_corrected(merge_result.path, pixel_transform)
    assert ",wrong" not in mapsam_edge.report(results_directory).table.read_text("utf-8")

    for directory_name in ("scans", "results", "results.studio"):
        shutil.copytree(tmp_path / directory_name, tmp_path / "copy" / directory_name)
    merge_result = mapsam_edge.merge(
        tmp_path / "copy/results", tmp_path / "b.gpkg", vectors="polygons"
    )
    assert_region_is_corrected(merge_result.path, pixel_transform)

    shutil.rmtree(tmp_path / "results.studio")
    with pytest.raises(InputError, match=r"results\.studio.*--project"):
        mapsam_edge.studio(results_directory, project=tmp_path / "mistyped", port=0)
    with pytest.raises(MapSamError, match=r"results\.studio"):
        mapsam_edge.merge(results_directory, tmp_path / "c.gpkg", vectors="polygons")
