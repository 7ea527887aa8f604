import numpy as np
import onnxruntime
import pytest

from mapsam_runtime.backends.check import find_check_failure
from mapsam_runtime.backends.onnxruntime import CPU_PROVIDER, OnnxRuntimeCudaBackend
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import OutOfGpuMemoryError


class GpulessCudaBackend(OnnxRuntimeCudaBackend):
    def __init__(self, bundle):
        super().__init__(bundle, "onnxruntime-cuda", "fp16", None)

    def _find_device(self):
        return "none"

    def load_on_cpu(self):
        self.provider, self.device_type = CPU_PROVIDER, "cpu"
        self.load()


def test_cuda_backend_never_falls_back_to_cpu_provider(no_gpu, red_bundle):
    with pytest.raises(Exception, match=r"(?i)cuda"):
        GpulessCudaBackend(Bundle.open(red_bundle)).load()


def test_cuda_backend_io_binding_passes_check(tiny_bundle):
    bundle = Bundle.open(tiny_bundle)
    backend = GpulessCudaBackend(bundle)
    backend.load_on_cpu()
    assert find_check_failure(backend, bundle.load_check_tensors()) is None


@pytest.mark.parametrize(
    ("library_message", "expected_class"),
    [
        ("Failed to allocate memory for requested buffer of size 1024", OutOfGpuMemoryError),
        ("CUDA failure 2: out of memory", OutOfGpuMemoryError),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", OutOfGpuMemoryError),
        ("CUDA failure 700: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_cuda_backend_translates_only_allocation_errors(
    red_bundle, monkeypatch, library_message, expected_class
):
    def raise_library_error(session, binding):
        raise RuntimeError(library_message)

    backend = GpulessCudaBackend(Bundle.open(red_bundle))
    backend.load_on_cpu()
    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", raise_library_error)
    with pytest.raises(expected_class):
        backend.run({"tiles": np.zeros((8, 64, 64, 3), np.uint8)}, ["probabilities"])
