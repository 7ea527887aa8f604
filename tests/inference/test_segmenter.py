import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mapsam_edge import Segmenter, info
from mapsam_runtime.backends import selection
from mapsam_runtime.backends.check import compute_relative_error
from mapsam_runtime.backends.openvino import OpenVinoBackend
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason, BundleError, InputError
from tests.helpers import draw_sheet


@pytest.fixture
def bundle_copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "copy.mapsam")


def edit_manifest(bundle_path, old_text, new_text):
    path = bundle_path / "manifest.json"
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


def corrupt_weights(bundle_path, graph_name):
    """Flip the sign bit of every weight of a graph, and write a manifest with the new hashes."""
    bundle, weights_path = Bundle.open(bundle_path), bundle_path / f"{graph_name}.data"
    (np.fromfile(weights_path, np.uint32) ^ np.uint32(1 << 31)).tofile(weights_path)
    Bundle.write_manifest(bundle_path, bundle.model, bundle.stages, bundle.source)


@pytest.mark.parametrize(
    ("corrupt_bundle", "expected_pattern"),
    [
        (lambda path: (path / "check.npz").unlink(), r"check\.npz: "),
        (lambda path: (path / "decoder.fp32.onnx").write_bytes(b"x"), r"decoder\.fp32\.onnx: "),
        (lambda path: (path / "manifest.json").unlink(), r"copy\.mapsam: .*manifest\.json"),
        (lambda path: edit_manifest(path, '_version": 2', '_version": 3'), "format 3.*2"),
        (lambda path: edit_manifest(path, '"overlap": 9', '"overlap": 3'), r"manifest\.json: "),
        (lambda path: edit_manifest(path, '"files": {', '"files": '), r"manifest\.json: "),
        (shutil.rmtree, r"copy\.mapsam: "),
    ],
)
def test_segmenter_rejects_corrupt_bundle(bundle_copy, corrupt_bundle, expected_pattern):
    corrupt_bundle(bundle_copy)
    with pytest.raises(BundleError, match=expected_pattern):
        Segmenter(bundle_copy)


@pytest.mark.parametrize("stage", ["encoder", "decoder"])
@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_segmenter_rejects_graph_that_fails_the_check(bundle_copy, stage, backend):
    corrupt_weights(bundle_copy, f"{stage}.fp32.onnx")
    for _ in range(2):  # The second attempt reads the cached check result.
        with pytest.raises(BackendError, match=rf"\b{stage}\b") as exc_info:
            Segmenter(bundle_copy, backend, "fp32")
        assert exc_info.value.reason is BackendErrorReason.CHECK_FAILED


def test_auto_precision_skips_int8_graph_that_fails_the_check(bundle_copy):
    corrupt_weights(bundle_copy, "encoder.int8.onnx")
    segmenter = Segmenter(bundle_copy)
    error = segmenter.predictor.skipped_backends["openvino int8"]
    assert segmenter.precision != "int8" and error.reason is BackendErrorReason.CHECK_FAILED
    assert segmenter.passed_over["openvino int8"] == str(error)
    assert info(bundle_copy)["backends"]["openvino int8"] == {"works": False, "detail": str(error)}


def test_auto_precision_skips_int8_if_it_is_slower(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path))
    monkeypatch.setattr(
        selection,
        "_measure_latency",
        lambda backend, _: 2.0 if backend.precision == "int8" else 1.0,
    )
    error = Segmenter(tiny_bundle).predictor.skipped_backends["openvino int8"]
    assert error.reason is BackendErrorReason.SLOWER
    assert Segmenter(tiny_bundle, precision="int8").precision == "int8"


def test_relative_error_of_nan_is_infinite():
    assert compute_relative_error(np.float32([1, np.nan]), np.float32([1, 1])) == np.inf


@pytest.mark.parametrize(("cache_name", "expected_count"), [("cache", 1), ("file/cache", 2)])
def test_check_runs_once_if_cache_is_writable(
    red_bundle, tmp_path, monkeypatch, cache_name, expected_count
):
    checked_backends = []
    monkeypatch.setattr(
        selection, "find_check_failure", lambda backend, _: checked_backends.append(backend)
    )
    (tmp_path / "file").touch()
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path / cache_name))
    for _ in range(2):
        Segmenter(red_bundle)
    assert len(checked_backends) == expected_count


def test_segmenter_rejects_bundle_backend_for_checkpoint(tmp_path):
    with pytest.raises(InputError, match="--backend openvino"):
        Segmenter(tmp_path / "roads.pt", "openvino")


@pytest.mark.parametrize(
    ("tiles", "expected_pattern"),
    [
        (np.zeros((1, 64, 64, 3)), "float64"),
        (np.zeros((64, 64, 3), np.uint8), r"\(N, H, W, 3\)"),
        (np.zeros((1, 3, 64, 64), np.uint8), r"\(N, H, W, 3\)"),
        (np.zeros((1, 64, 65, 3), np.uint8), "H and W of 64"),
        ([], "list"),
    ],
)
def test_predict_rejects_invalid_tiles(red_segmenter, tiles, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        red_segmenter.predict(tiles)


def test_predict_accepts_empty_batch_and_strided_view(red_segmenter):
    assert red_segmenter.predict(np.zeros((0, 64, 64, 3), np.uint8)).shape == (0, 64, 64)
    strided_view = draw_sheet()[0][None, :64, 64:0:-1]
    actual = red_segmenter.predict(strided_view)
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, red_segmenter.predict(strided_view.copy()))


def test_predict_is_thread_safe(tiny_bundle):
    segmenter = Segmenter(tiny_bundle)
    tiles = [draw_sheet(64, 64, seed)[0][None] for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(segmenter.predict, tiles * 8))
    np.testing.assert_array_equal(actual, [segmenter.predict(tile) for tile in tiles] * 8)


def test_predict_imports_one_backend_and_no_large_library(red_bundle):
    script = """
import json, sys, numpy, mapsam_edge
mapsam_edge.Segmenter(sys.argv[1], "openvino").predict(numpy.zeros((1, 64, 64, 3), "uint8"))
print(json.dumps(list(sys.modules)))
"""
    modules = set(json.loads(subprocess.check_output([sys.executable, "-c", script, red_bundle])))
    assert "openvino" in modules
    assert not modules & {"torch", "rasterio", "scipy", "onnxruntime", "PIL", "click"}


def test_openvino_first_request_runs_without_concurrency(red_bundle):
    backend = OpenVinoBackend(Bundle.open(red_bundle), "openvino", "fp32", None)
    backend.worker_count, events = 2, []

    def record_request(stage, inputs, worker_index):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return [np.zeros((1, 1))]

    backend._run_request = record_request
    backend.run({"tiles": np.zeros((6, 1))}, ["probabilities"])
    assert events[:2] == ["start", "end"] and len(events) == 12


def test_info_returns_stored_keys(red_bundle):
    actual = json.loads(json.dumps(info(red_bundle)))
    expected = {  # "reduction" is the downsample factor, and "forms" the geometry statistics.
        "feature": "red",
        "features": ["red"],
        "tiles": {"smallest": 64, "largest": 64, "step": 64, "overlap": 9},
        "ppi": 300,
        "metres_per_pixel": 2,
        "reduction": 1,
        "forms": {},
        "stages": {"colour": ["fp32"]},
        "engines": [],
    }
    assert {key: actual[key] for key in expected} == expected
    assert actual.keys() - expected == {"path", "sha256", "source", "backends", "cuda_kernel"}
