import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mapsam_runtime.backends.cuda import kernel
from mapsam_runtime.errors import BackendError
from tests.helpers import REPOSITORY_ROOT
from tests.kernels.reference import compute_reference_attention, generate_cases

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


@pytest.fixture(scope="module")
def host_kernel(tmp_path_factory):
    library_path = tmp_path_factory.mktemp("shim") / "shim.so"
    flags = [
        "-O2",
        "-shared",
        "-Xcompiler",
        "-fPIC,-fno-strict-aliasing",
        f"-I{REPOSITORY_ROOT / 'kernels'}",
    ]
    subprocess.run(
        ["nvcc", *flags, REPOSITORY_ROOT / "tests/kernels/host_shim.cpp", "-o", library_path],
        check=True,
    )
    return ctypes.CDLL(str(library_path)).run_on_host


@pytest.mark.parametrize("double_softmax", [0, 1])
@pytest.mark.parametrize(
    "case", list(generate_cases()), ids=lambda case: f"{case[1].shape[1]} keys"
)
def test_kernel_source_matches_fp64_reference(host_kernel, case, double_softmax):
    q, k, v, mask, head_count = case
    padded_output = np.full((len(q) + 1, *q.shape[1:]), np.nan, np.float16)
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (q, k, v, mask, padded_output)]
    assert host_kernel(*pointers, len(q), head_count, q.shape[1], k.shape[1], double_softmax) == 0
    expected = compute_reference_attention(q, k, v, mask, head_count, double_softmax)
    np.testing.assert_allclose(padded_output[:-1], expected, atol=2e-3, rtol=1e-3, equal_nan=False)
    assert np.isnan(padded_output[-1]).all()


def test_kernel_library_contains_every_architecture():
    library_bytes = Path(kernel.load_library()._name).read_bytes()
    assert all(
        f"sm_{architecture}".encode() in library_bytes for architecture in (75, 80, 86, 87, 89, 90)
    )


def test_launch_kernel_rejects_invalid_arguments():
    with pytest.raises(BackendError, match="invalid argument"):
        kernel.launch_kernel([256] * 5, 1, 8, 7, 0, 1, 0)
    with pytest.raises(BackendError, match="misaligned"):
        kernel.launch_kernel([258] * 5, 1, 8, 7, 16, 1, 0)
