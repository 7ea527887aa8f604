"""The reason codes of backends that cannot start."""

import pytest

from mapsam_runtime.backends import selection
from mapsam_runtime.backends.selection import select_backend, start_first_available
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason
from tests.helpers import run_cli


def get_failure_reason(bundle_path, backend, precision):
    with pytest.raises(BackendError) as exc_info:
        select_backend(Bundle.open(bundle_path), backend, precision, None)
    return exc_info.value.reason


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "onnxruntime-cuda"])
def test_named_gpu_backend_never_falls_back(no_gpu, red_bundle, backend):
    actual = get_failure_reason(red_bundle, backend, "auto")
    assert actual in (BackendErrorReason.NO_GPU, BackendErrorReason.NOT_INSTALLED)


def test_cli_reports_unavailable_backend_in_one_line(no_gpu, red_bundle):
    process = run_cli("bench", "--engine", red_bundle, "--backend", "tensorrt-rtx")
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2 and "tensorrt-rtx fp16" in line


def test_missing_int8_graph_reports_no_graph(red_bundle):
    assert get_failure_reason(red_bundle, "openvino", "int8") is BackendErrorReason.NO_GRAPH


def test_int8_on_arm_reports_unsupported_cpu(tiny_bundle, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert get_failure_reason(tiny_bundle, "openvino", "int8") is BackendErrorReason.UNSUPPORTED_CPU


def test_slower_int8_is_cached_with_its_reason(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path))
    measured_precisions = []

    def measure_latency(backend, tile):
        measured_precisions.append(backend.precision)
        return 2.0 if backend.precision == "int8" else 1.0

    monkeypatch.setattr(selection, "_measure_latency", measure_latency)
    for _ in range(2):
        skipped = select_backend(Bundle.open(tiny_bundle), "openvino", "auto", None).skipped
        assert skipped["openvino int8"].reason is BackendErrorReason.SLOWER
    assert measured_precisions.count("int8") == 1


def test_skipped_errors_keep_reason_but_no_traceback(tmp_path):
    def raise_no_gpu():
        raise BackendError("message", BackendErrorReason.NO_GPU)

    result = start_first_available(tmp_path, {"gpu": raise_no_gpu, "cpu": lambda: "backend"})
    error = result.skipped["gpu"]
    assert (result.backend, str(error)) == ("backend", "message")
    assert error.reason is BackendErrorReason.NO_GPU and error.__traceback__ is None
