import threading
from collections import Counter

import numpy as np
import pytest
import rasterio
import rasterio.warp
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mapsam_edge
from mapsam_edge import infer
from mapsam_runtime.errors import AccessError, SheetError
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.iiif.http_client import MAX_ATTEMPTS, MAX_CONNECTIONS, NotFoundError
from mapsam_runtime.sheets.iiif.service import ImageService
from mapsam_runtime.sheets.source import Window
from tests.fakes.iiif_servers import FakeIiifServer, build_annotation, run_iipimage
from tests.helpers import compute_iou, get_statuses, read_mask, write_raster
from tests.runtime.sheets.helpers import compute_mean_error
from tests.runtime.sheets.iiif.helpers import CORNERS, IMAGE_SIZE, PIXELS, write_document


@pytest.fixture(scope="module")
def expected_mask(red_segmenter, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    path = write_raster(directory / "a.tif", PIXELS)
    return read_mask(red_segmenter.segment(path, directory).mask)


@pytest.mark.parametrize("scale", [1, 0.5])
def test_iipimage_mask_matches_file_and_is_georeferenced(red_segmenter, tmp_path, scale):
    # A scale of 0.5 simulates a scan at twice the resolution.
    pixels = np.asarray(
        Image.fromarray(PIXELS).resize([round(length / scale) for length in IMAGE_SIZE])
    )
    image_path = write_raster(tmp_path / "a.tif", pixels)
    expected_result = red_segmenter.segment(image_path, tmp_path / "expected", scale=scale)
    with run_iipimage(tmp_path, pixels) as service_url:
        path = write_document(
            tmp_path / "a.json", build_annotation(service_url, IMAGE_SIZE, CORNERS)
        )
        (actual_result,) = infer(red_segmenter, path, tmp_path / "out", scale=scale)
    assert compute_iou(read_mask(actual_result.mask), read_mask(expected_result.mask)) >= 0.95
    with rasterio.open(actual_result.mask) as mask:
        bounds = rasterio.warp.transform_bounds(mask.crs, "EPSG:4326", *mask.bounds)
    assert bounds == pytest.approx((7.44, 47 - 603e-5, 7.44 + 777e-5, 47), abs=1e-5)


@pytest.mark.parametrize("api_version", [2, 3])
@pytest.mark.parametrize(
    ("compliance_level", "info_overrides"),
    [(0, {}), (0, {"tiles": None}), (1, {}), (2, {"tiles": None, "maxArea": 90_000})],
)
def test_image_is_fetched_once_at_every_version_and_compliance_level(
    red_segmenter, expected_mask, tmp_path, api_version, compliance_level, info_overrides
):
    with FakeIiifServer(PIXELS, api_version, compliance_level, **info_overrides) as server:
        (result,) = infer(red_segmenter, server.service_url, tmp_path)
        assert result.input == server.service_url
        assert compute_iou(read_mask(result.mask), expected_mask) >= 0.95
        assert max(Counter(server.tile_paths).values()) == 1
        assert server.max_concurrency <= MAX_CONNECTIONS
        server.request_paths.clear()
        results = infer(red_segmenter, f"{server.service_url}/info.json", tmp_path)
        assert get_statuses(results) == ["skipped"]
        assert mapsam_edge.report(tmp_path).done == 1
        assert len(server.request_paths) == 1
    assert [user_agent.split("/")[0] for user_agent in server.user_agents] == ["mapsam-edge"]


def test_downsampled_read_requests_scaled_tiles(red_segmenter, server, tmp_path):
    infer(red_segmenter, server.service_url, tmp_path, scale=0.5)
    assert len(server.tile_paths) == 4
    assert "/image/0,0,400,400/200,/0/default.jpg" in server.tile_paths
    (actual,) = open_sheet(server.service_url).read_windows([Window(101, 203, 300, 402)], 3)
    expected = Image.fromarray(PIXELS[101:401, 203:605]).reduce(3)
    assert compute_mean_error(actual.pixels, expected) < 5


def test_transient_errors_are_retried(red_segmenter, expected_mask, server, tmp_path):
    attempt_counts = Counter()

    def fail_first_two_attempts(path):
        attempt_counts[path] += 1
        body = server.build_response(path)[2]
        responses = [
            (503, {"Retry-After": "0"}, b""),
            (500, {}, b""),
            (200, {"Content-Length": len(body)}, body[:100]),  # The connection closes early.
            (200, {}, body[: len(body) // 2]) if path.endswith(".jpg") else (502, {}, b""),
        ]
        index = (len(attempt_counts) + attempt_counts[path]) % len(responses)
        return responses[index] if attempt_counts[path] <= 2 else None

    server.intercept_request = fail_first_two_attempts
    (result,) = infer(red_segmenter, f"{server.service_url}/info.json", tmp_path)
    assert compute_iou(read_mask(result.mask), expected_mask) >= 0.95


@pytest.mark.parametrize(
    ("response", "expected_error", "expected_text"),
    [
        ((404, {}, b""), NotFoundError, "HTTP 404"),
        ((503, {}, b""), AccessError, "HTTP 503"),
        ((429, {"Retry-After": "3600"}, b""), AccessError, "3600 seconds"),
        ((200, {}, b"<html>"), AccessError, "400, 400"),
        ((302, {"Location": "file://{directory}/tile.jpg"}, b""), SheetError, "file://"),
    ],
)
def test_permanent_tile_error_fails_sheet(
    red_segmenter, server, tmp_path, response, expected_error, expected_text
):
    status_code, headers, body = response
    headers = {name: value.format(directory=tmp_path) for name, value in headers.items()}
    server.intercept_request = lambda path: "400,400,200" in path and (status_code, headers, body)
    (result,) = infer(red_segmenter, server.service_url, tmp_path)
    assert type(result.exception) is expected_error
    assert expected_text in result.error
    assert not list(tmp_path.glob("*.tif"))
    assert max(Counter(server.request_paths).values()) <= MAX_ATTEMPTS
    assert mapsam_edge.report(tmp_path).failed == 1


def test_tiles_are_prefetched_during_inference(red_segmenter, server, tmp_path, monkeypatch):
    last_tile_requested, predict_tiles = threading.Event(), red_segmenter.predictor.predict

    def predict_after_last_request(tiles):
        assert last_tile_requested.wait(20)
        return predict_tiles(tiles)

    server.intercept_request = lambda path: "600,600" in path and last_tile_requested.set()
    monkeypatch.setattr(red_segmenter.predictor, "predict", predict_after_last_request)
    assert get_statuses(infer(red_segmenter, server.service_url, tmp_path)) == ["done"]


def test_evaluate_accepts_url(red_segmenter, expected_mask, server, tmp_path):
    Image.fromarray(expected_mask).save(tmp_path / "mask.png")
    scores = mapsam_edge.evaluate(red_segmenter, server.service_url, labels=tmp_path / "mask.png")
    assert scores["iou"] > 0.95


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    tile_size=st.integers(16, 128),
    max_area=st.integers(256, 20_000),
    scale_factor=st.sampled_from([1, 2, 4]),
)
def test_list_tiles_partitions_image_within_max_area(shape, tile_size, max_area, scale_factor):
    info = {"height": shape[0], "width": shape[1], "tiles": [{"width": tile_size}]}
    service = ImageService.from_info(info | {"maxArea": max_area}, "http://127.0.0.1/image")
    coverage_counts = np.zeros(shape, int)
    for tile in service.list_tiles(Window(0, 0, *shape), scale_factor):
        top, left, height, width = tile.region
        coverage_counts[top : top + height, left : left + width] += 1
        assert top + height <= shape[0] and left + width <= shape[1]
        assert np.prod(tile.region.get_downsampled_shape(scale_factor)) <= max_area
    assert (coverage_counts == 1).all()
