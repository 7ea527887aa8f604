"""Loading and launching the compiled masked cross-attention kernel."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, files
from os import environ

from mapsam_runtime.errors import BackendError, describe_cause

HEAD_SIZE = 16
_LIBRARY_FILENAMES = ("libmapsam_kernels.so", "mapsam_kernels.dll")


@cache
def load_library() -> ctypes.CDLL:
    library_path = environ.get("MAPSAM_EDGE_KERNELS") or _find_installed_library()
    if library_path is None:
        raise BackendError("the kernel library is missing, as this install was built without nvcc")
    try:
        library = ctypes.CDLL(library_path)
    except OSError as error:
        raise BackendError(f"cannot load {library_path}: {describe_cause(error)}") from error
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    library.mapsam_masked_attention.argtypes = [*[pointer] * 5, *[integer] * 5, pointer]
    library.mapsam_error_text.restype = ctypes.c_char_p
    return library


def get_load_error() -> str | None:
    try:
        load_library()
    except BackendError as error:
        return str(error)
    return None


def launch_kernel(
    device_pointers: Sequence[int],
    batch_size: int,
    head_count: int,
    query_count: int,
    key_count: int,
    double_softmax: int,
    stream: int,
) -> None:
    """`device_pointers` are queries, keys, values, mask and output, as in masked_attention.h."""
    status_code = load_library().mapsam_masked_attention(
        *device_pointers, batch_size, head_count, query_count, key_count, double_softmax, stream
    )
    if status_code:
        message = load_library().mapsam_error_text(status_code).decode()
        raise BackendError(f"the masked attention kernel failed: {message}")


def _find_installed_library() -> str | None:
    # In an editable install, the library is not in this module's directory.
    try:
        matches = [file for file in files("mapsam-edge") or () if file.name in _LIBRARY_FILENAMES]
    except PackageNotFoundError:
        return None
    return str(matches[0].locate()) if matches else None
