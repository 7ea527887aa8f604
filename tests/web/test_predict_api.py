import io
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
import urllib3
from PIL import Image

import mapsam_edge
from mapsam_edge.web.predict_api import app, prediction
from mapsam_runtime.errors import SheetError
from tests.helpers import compute_iou, draw_sheet, run_server, wait_until
from tests.web.studio.drivers import COMMAND_WITHOUT_TORCH, read_server_url

http_pool = urllib3.PoolManager(maxsize=40, retries=False)


@pytest.fixture(scope="module")
def base_url(red_segmenter):
    with run_server(mapsam_edge.serve, red_segmenter) as url:
        yield url


def encode_image(pixels, image_format="PNG", **save_options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **save_options)
    return buffer.getvalue()


def post_image(base_url, body, query=""):
    return http_pool.request("POST", f"{base_url}predict{query}", body=body)


def decode_probabilities(response):
    assert (response.status, response.headers["content-type"]) == (200, "image/png")
    return np.asarray(Image.open(io.BytesIO(response.data)))


@pytest.mark.parametrize(("image_format", "ppi"), [("PNG", 300), ("JPEG", 300), ("TIFF", 400)])
def test_predict_matches_infer(base_url, red_segmenter, tmp_path, image_format, ppi):
    body = encode_image(draw_sheet()[0], image_format, dpi=(ppi, ppi))
    (tmp_path / "a.tif").write_bytes(body)
    result = red_segmenter.segment(tmp_path / "a.tif", tmp_path / "output", probabilities=True)
    actual = decode_probabilities(post_image(base_url, body))
    with rasterio.open(result.probabilities) as expected:
        np.testing.assert_array_equal(actual, expected.read(1))


def test_predict_isolates_concurrent_clients(base_url):
    def compute_client_ious(seed):
        pixels, expected = draw_sheet(150, 150 + seed, seed)
        responses = [post_image(base_url, encode_image(pixels)) for _ in range(4)]
        masks = [decode_probabilities(response) > 127 for response in responses]
        return [compute_iou(actual, expected) for actual in masks]

    with ThreadPoolExecutor(16) as executor:
        assert np.min(list(executor.map(compute_client_ious, range(16)))) > 0.85


def test_model_route_describes_model_and_limits(base_url, red_segmenter):
    assert http_pool.request("GET", f"{base_url}model").json() == {
        "features": ["red"],
        "sha256": red_segmenter.sha256,
        "ppi": 300,
        "tile_size": 64,
        "backend": red_segmenter.backend,
        "precision": "fp32",
        "limits": {"bytes": 64 << 20, "megapixels": 100, "requests": 32},
    }


def test_openapi_keeps_names_used_by_generated_clients(base_url):
    document = http_pool.request("GET", f"{base_url}openapi.json").json()
    assert document["paths"].keys() == {"/model", "/predict"}
    assert document["paths"]["/model"]["get"]["operationId"] == "model"
    operation = document["paths"]["/predict"]["post"]
    assert operation["operationId"] == "predict" and "requestBody" in operation
    parameter_names = [parameter["name"] for parameter in operation["parameters"]]
    assert parameter_names == ["feature", "ppi", "scale", "white_level"]
    assert document["components"]["schemas"].keys() == {"Limits", "ModelDescription", "Refusal"}


def test_predict_rejects_invalid_requests(base_url, tmp_path):
    png_bytes, oversized_path = encode_image(draw_sheet()[0]), tmp_path / "a.tif"
    two_page_tiff = encode_image(
        draw_sheet()[0], "TIFF", save_all=True, append_images=[Image.fromarray(draw_sheet()[0])]
    )
    with rasterio.open(
        oversized_path, "w", "GTiff", 20_000, 20_000, 1, dtype="uint8", sparse_ok=True
    ):
        pass
    for body, query, expected_status, expected_text in (
        (b"", "", 400, "no body"),
        (b"<VRTDataset/>", "", 400, "The image: "),
        (b"%PDF-1.7", "", 400, "PDF"),
        (png_bytes[:5000], "", 400, "The image: "),
        (b"II*\0", "", 400, "The image: "),
        (two_page_tiff, "", 400, "2 pages"),
        (png_bytes, "?feature=blue", 400, "red; got 'blue'"),
        (png_bytes, "?ppi=many", 400, "ppi"),
        (png_bytes, "?featur=red", 400, "'featur'"),
        (oversized_path.read_bytes(), "", 413, "400 megapixels"),
    ):
        response = post_image(base_url, body, query)
        detail = response.json()["detail"]
        assert response.status == expected_status and expected_text in detail, detail
        assert tempfile.gettempdir() not in detail and "mapsam-edge-" not in detail


def test_predict_removes_temporary_path_from_error_detail(base_url, monkeypatch):
    def raise_sheet_error(predictor, sheet, *_):
        path = Path(sheet.source.uri)
        raise SheetError(f"cannot decode {path.name} ({path}).", path=path)

    monkeypatch.setattr(prediction, "_predict_page", raise_sheet_error)
    detail = post_image(base_url, encode_image(draw_sheet()[0])).json()["detail"]
    assert detail == "The image: cannot decode the image (the image)."


def test_predict_rejects_oversized_body_before_upload(base_url, monkeypatch):
    url = urllib3.util.parse_url(base_url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 1000)
    assert post_image(base_url, iter([bytes(600)] * 2)).status == 413


def test_predict_returns_408_for_incomplete_upload(base_url, monkeypatch):
    monkeypatch.setattr(app, "BODY_TIMEOUT_SECONDS", 0.05)
    url = urllib3.util.parse_url(base_url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_predict_returns_503_when_queue_is_full(base_url, monkeypatch):
    release_event, request_count = threading.Event(), app.MAX_PENDING_REQUESTS + 3
    monkeypatch.setattr(app, "predict_png", lambda *_: release_event.wait(60) and b"")
    with ThreadPoolExecutor(request_count) as executor:
        futures = [executor.submit(post_image, base_url, b"x") for _ in range(request_count)]
        wait_until(lambda: sum(future.done() for future in futures) == 3)
        release_event.set()
    actual = sorted(future.result().status for future in futures)
    assert actual == [200] * app.MAX_PENDING_REQUESTS + [503] * 3


def test_serve_command_runs_without_pytorch_and_exits_cleanly(red_bundle):
    command = [*COMMAND_WITHOUT_TORCH, "serve", "--engine", red_bundle, "--port", "0"]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipe_options) as process:
        status_code = post_image(read_server_url(process), encode_image(draw_sheet()[0])).status
        process.terminate()
        assert (status_code, process.communicate()[1], process.returncode) == (200, "", 0)
