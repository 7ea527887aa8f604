import json

import pyogrio
import pytest

from mapsam_edge import infer
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.iiif.documents import MAX_DEPTH, list_images
from mapsam_runtime.sheets.iiif.http_client import NotFoundError
from mapsam_runtime.sheets.source import UnreadableSource, Window
from tests.fakes.iiif_servers import build_annotation, build_manifest
from tests.helpers import get_statuses, list_files, run_cli, write_raster
from tests.runtime.sheets.helpers import read_valid_pixel_count
from tests.runtime.sheets.iiif.helpers import (
    CORNERS,
    IMAGE_SIZE,
    PIXELS,
    BlockedRequestError,
    write_document,
)


def publish_cyclic_collections(server, api_version):
    """Return the URL of a collection that has a manifest, a cycle and a broken link."""
    base_url, members_key = server.base_url, "manifests" if api_version == 2 else "items"
    outer_members = [{"@id": f"{base_url}/{name}.json"} for name in ("inner", "missing")]
    inner_members = [{"id": f"{base_url}/{name}.json"} for name in ("outer", "atlas")]
    server.documents |= {
        "/outer.json": {"type": "Collection", members_key: outer_members},
        "/inner.json": {"type": "Collection", "label": "../..", members_key: inner_members},
        "/atlas.json": build_manifest(api_version, server.service_url, IMAGE_SIZE),
    }
    return f"{base_url}/outer.json"


@pytest.mark.parametrize("api_version", [2, 3])
def test_list_images_handles_cycle_and_broken_link(server, api_version):
    valid_entry, missing_entry = list_images(publish_cyclic_collections(server, api_version))
    assert valid_entry.source.uri == server.service_url
    assert valid_entry.directory == "image/Atlas- one-two"
    assert isinstance(missing_entry.source.error, NotFoundError)


def test_infer_reports_broken_link_in_collection(red_bundle, server, tmp_path):
    url = publish_cyclic_collections(server, 3)
    process = run_cli("infer", "--engine", red_bundle, url, "-o", tmp_path, "--json")
    completed_result, failed_result = map(json.loads, process.stdout.splitlines())
    assert completed_result["mask"].startswith(str(tmp_path / "image/Atlas- one-two/"))
    assert failed_result["error"].startswith(f"{server.base_url}/missing.json: ")
    assert process.returncode == 1


def test_list_images_enforces_depth_limit(server):
    for depth in range(20):
        members = [f"{server.base_url}/{depth + 1}.json"]
        server.documents[f"/{depth}.json"] = {"type": "Collection", "items": members}
    (entry,) = list_images(f"{server.base_url}/0.json")
    assert entry.source.error.path == f"{server.base_url}/{MAX_DEPTH}.json"
    assert len(server.request_paths) == MAX_DEPTH + 1


def test_maps_on_one_image_are_separate_sheets(red_segmenter, server, tmp_path):
    left_outline, right_outline = (
        [(x, 0), (x + 100, 0), (x + 100, 301), (x, 301)] for x in (0, 250)
    )
    image_size, url = (388.5, 301.5), server.service_url  # The annotation is for a half-size copy.
    transformation = {"type": "thinPlateSpline"}
    annotations = [
        build_annotation(url, image_size, left_outline),
        build_annotation(
            url, image_size, right_outline, "map-2", west_longitude=9, transformation=transformation
        ),
    ]
    path = write_document(tmp_path / "maps.json", {"type": "AnnotationPage", "items": annotations})
    options = {"vectors": "polygons", "vector_format": "geojson"}
    output_directory = tmp_path / "out"
    left_result, right_result = infer(red_segmenter, path, output_directory, **options)
    assert left_result.control_points["method"] == "order1"
    assert right_result.control_points["method"] == "spline"
    assert read_valid_pixel_count(left_result) == 200 * 602
    west_longitude = pyogrio.read_info(right_result.vectors)["total_bounds"][0]
    assert west_longitude == pytest.approx(9.0025, abs=0.0005)
    assert len(server.tile_paths) < 2 * 16

    annotations[0] = build_annotation(url, image_size, left_outline, west_longitude=7.5)
    write_document(path, {"type": "AnnotationPage", "items": annotations})
    expected_files = list_files(output_directory)
    results = infer(red_segmenter, path, output_directory, **options)
    assert get_statuses(results) == ["done", "skipped"]
    assert list_files(output_directory) == expected_files


@pytest.mark.parametrize("location", ["embedded", "linked", "standalone"])
def test_canvas_annotation_georeferences_image(red_segmenter, server, tmp_path, location):
    annotation = build_annotation("canvas0", IMAGE_SIZE, CORNERS)
    manifest = build_manifest(3, server.service_url, IMAGE_SIZE)
    manifest_url = f"{server.base_url}/a.json"
    annotation["target"]["source"] |= {"type": "Canvas", "partOf": {"id": manifest_url}}
    if location == "embedded":
        manifest["items"][0]["annotations"] = [{"items": [annotation]}]
    if location == "linked":
        manifest["items"][0]["annotations"] = [{"id": f"{server.base_url}/georef.json"}]
    server.documents |= {"/a.json": manifest, "/georef.json": {"items": [annotation]}}
    path = write_document(tmp_path / "a.json", annotation if location == "standalone" else manifest)
    assert red_segmenter.segment(path, tmp_path / "out").control_points["points"] == 4


@pytest.mark.parametrize("fit_method", ["helmert", "projective", "polynomial"])
def test_annotation_sidecar_georeferences_file(tmp_path, fit_method):
    annotation = build_annotation(
        "unused", IMAGE_SIZE, CORNERS[:3], transformation={"type": fit_method}
    )
    for feature in annotation["body"]["features"]:  # Helmert needs square pixels: use the equator.
        feature["geometry"]["coordinates"][1] -= 47
    write_document(tmp_path / "a.json", annotation)
    sheet = open_sheet(write_raster(tmp_path / "a.tif", PIXELS))
    assert sheet.georeferencing.control_point_fit.residual_px < 0.1
    assert len(sheet.outline) == 3


def test_invalid_map_and_duplicate_id_do_not_affect_other_maps(red_segmenter, server, tmp_path):
    outlines = [CORNERS[index:] + CORNERS[:index] for index in range(3)]
    annotations = [
        build_annotation(server.service_url, IMAGE_SIZE, outline) for outline in outlines
    ]
    annotations[1]["body"]["features"] = []
    path = write_document(tmp_path / "a.json", {"type": "AnnotationPage", "items": annotations})
    assert get_statuses(infer(red_segmenter, path, tmp_path / "out")) == ["done", "failed", "done"]


# These samples lack data that georeferencing requires. The defects of the others are tolerated.
INVALID_SAMPLE_SUFFIXES = (
    "page-context-invalid", "page-items-invalid", "page-items-missing", "feature-geometry-invalid",
    "feature-properties-invalid", "feature-properties-missing", "transformation-invalid",
    "null-target-and-body", "selector-invalid", "value-invalid-1", "value-invalid-3",
    "value-invalid-4", "value-missing", "service-id-invalid", "service-id-missing",
    "service-invalid", "service-missing", "service-type-invalid", "service-type-missing",
)  # fmt: skip


def test_list_images_parses_sample_documents(data_directory):
    paths = sorted((data_directory / "iiif").glob("*/*.json"))
    assert len(paths) > 90
    for path in paths:
        sources = [entry.source for entry in list_images(str(path))]
        errors = [source.error for source in sources if isinstance(source, UnreadableSource)]
        if any(part in path.name for part in ("collection.", "canvas-target", "collectie.")):
            assert set(map(type, errors)) == {BlockedRequestError}, path.name
        elif path.stem.endswith(INVALID_SAMPLE_SUFFIXES):
            assert len(errors) == len(sources) == 1 and path.name in errors[0].path, path.name
        else:
            assert sources and not errors, (path.name, errors[:1])
        if path.parent.name == "image":
            service = sources[0].service
            assert service.build_urls(service.list_tiles(Window(0, 0, 1, 1), 1)[0])
        if path.parent.name == "annotation" and "plangeneral" in path.read_text() and not errors:
            georeferencing, outline = sources[0].annotation.fit_to_image((1860, 4708), path.name)
            assert georeferencing.control_point_fit.point_count == 4, path.name
            assert outline[0] == pytest.approx([117, 120], abs=0.2), path.name
