"""Error fields, pickling, and the conversion of library exceptions."""

import errno
import pickle

import pytest
from rasterio.errors import RasterioIOError

from mapsam_runtime.errors import (
    AccessError,
    BackendError,
    BackendErrorReason,
    InputError,
    MapSamError,
    OutOfGpuMemoryError,
    SheetError,
    is_out_of_memory,
    to_user_error,
)


@pytest.mark.parametrize(
    "expected",
    [
        SheetError("reason; hint.", path="a.tif"),
        InputError("reason; hint."),
        BackendError("no driver", BackendErrorReason.NO_GPU, path="roads.mapsam"),
        OutOfGpuMemoryError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_pickle_preserves_error_class_message_and_fields(expected):
    actual = pickle.loads(pickle.dumps(expected))
    assert (type(actual), str(actual)) == (type(expected), str(expected))
    assert (actual.args, vars(actual)) == (expected.args, vars(expected))


def test_error_message_joins_path_and_detail(tmp_path):
    error = SheetError("reason; hint.", path=tmp_path)
    assert (error.path, error.detail) == (str(tmp_path), "reason; hint.")
    assert str(error) == f"{tmp_path}: reason; hint."


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Out of memory in InitBlockInfo().", True),
        ("gdalrasterblock.cpp, 1102: cannot allocate 1073741824 bytes", True),
        ("libjpeg: Insufficient memory (case 4)", True),
        ("std::bad_alloc", True),
        ("TIFFReadEncodedStrip() failed.", False),
    ],
)
def test_is_out_of_memory_matches_library_message_in_cause(message, expected):
    error = RasterioIOError("Read failed.")
    error.__cause__ = RuntimeError(message)
    assert is_out_of_memory(error) is expected


def test_to_user_error_returns_user_error_unchanged():
    error = InputError("reason; hint.")
    assert to_user_error(error, "a.tif", "out") is error


@pytest.mark.parametrize(
    ("error", "arguments", "expected_class", "expected_path", "expected_text"),
    [
        (MemoryError(), (), AccessError, None, "memory"),
        (MemoryError(), ("a.tif", "out"), AccessError, "a.tif", "memory"),
        (OSError(errno.ENOSPC, "Disk full"), ("a.tif", "out"), AccessError, "a.tif", "out (Disk"),
        (OSError(errno.EACCES, "Denied", "b.pt"), (), AccessError, "b.pt", "Denied"),
        (KeyError("x"), ("a.tif", "out"), SheetError, "a.tif", "KeyError"),
        (KeyError("x"), (), MapSamError, None, "--verbose"),
    ],
)
def test_to_user_error_classifies_exception(
    error, arguments, expected_class, expected_path, expected_text
):
    actual = to_user_error(error, *arguments)
    assert (type(actual), actual.path) == (expected_class, expected_path)
    assert expected_text in actual.detail
