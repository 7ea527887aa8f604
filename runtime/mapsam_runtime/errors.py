"""User-facing errors. Each message is one sentence with the path, the reason and a hint."""

import errno
import re
from enum import StrEnum, auto

_WRITE_HINTS = {
    errno.ENOSPC: "free disk space or choose another directory",
    errno.EDQUOT: "free disk space or choose another directory",
    errno.EACCES: "close any program that has the file open, and check the write permission",
    errno.ENAMETOOLONG: "choose a shorter name",
}


class MapSamError(Exception):
    """Base class of all errors caused by invalid input or an unsupported machine.

    `path` is the file, URI or page that the error is about; `detail` is the rest of the message.
    """

    def __init__(self, detail: str, *, path: object = None) -> None:
        super().__init__(detail)
        self.detail, self.path = detail, None if path is None else str(path)

    def __str__(self) -> str:
        return self.detail if self.path is None else f"{self.path}: {self.detail}"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle and copy without calling `__init__`, whose signature differs by subclass."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class BundleError(MapSamError):
    """A bundle is missing, modified or of a newer format version."""


class BackendErrorReason(StrEnum):
    NO_GPU = auto()  # No NVIDIA device, or no driver
    NOT_INSTALLED = auto()  # The library is missing, or was built without CUDA.
    NO_GRAPH = auto()  # The bundle has no graph for the requested precision.
    UNSUPPORTED_CPU = auto()
    UNSUPPORTED_GPU = auto()
    DRIVER_TOO_OLD = auto()
    CHECK_FAILED = auto()  # The predictions for the check tiles are out of tolerance.
    SLOWER = auto()  # A backend of higher precision is faster.
    OUT_OF_MEMORY = auto()
    OTHER = auto()


class BackendError(MapSamError):
    """A backend cannot run on this machine, or its predictions are incorrect."""

    def __init__(
        self,
        detail: str,
        reason: BackendErrorReason = BackendErrorReason.OTHER,
        *,
        path: object = None,
    ) -> None:
        super().__init__(detail, path=path)
        self.reason = reason


class OutOfGpuMemoryError(BackendError):
    def __init__(self) -> None:
        detail = "The GPU is out of memory; close other programs, or use --backend openvino."
        super().__init__(detail, BackendErrorReason.OUT_OF_MEMORY)


class SheetError(MapSamError):
    """One sheet cannot be read or its results cannot be written."""


class AccessError(SheetError):
    """A disk, network or memory error. The sheet may be valid, so a retry may succeed."""


class TooLargeError(SheetError):
    """A sheet exceeds a documented size limit."""


class InputError(MapSamError, ValueError):
    """An argument, a checkpoint or a label set is invalid."""


def describe_cause(error: BaseException) -> str:
    """Return the message of the root cause of `error`, as one line of at most 300 characters."""
    while error.__cause__ is not None and not isinstance(error, MapSamError):
        error = error.__cause__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def get_write_hint(error: OSError) -> str:
    return _WRITE_HINTS.get(error.errno or 0, "check that path or choose another")


def is_out_of_memory(error: BaseException) -> bool:
    """GDAL and its codecs report allocation failures only in the message text."""
    pattern = r"out ?of ?memory|(cannot|unable to|failed to) allocate|insufficient memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(pattern, describe_cause(error), re.I))


def to_user_error(
    error: Exception, path: object = None, output_directory: object = None
) -> MapSamError:
    """Convert any exception to a user-facing error. A `MapSamError` is returned unchanged.

    If `error` occurred while processing a sheet, pass that sheet's `path` and `output_directory`.
    """
    if isinstance(error, MapSamError):
        return error
    reason = describe_cause(error)
    if is_out_of_memory(error):
        hint = "close other programs" + (", or split the sheet into parts" if path else "")
        return AccessError(f"Out of memory; {hint}.", path=path)
    if isinstance(error, OSError) and output_directory and error.errno is not None:
        failed_path = error.filename2 or error.filename or output_directory
        detail = f"cannot write the results to {failed_path} ({reason}); {get_write_hint(error)}."
        return AccessError(detail, path=path)
    if isinstance(error, OSError) and error.filename:
        return AccessError(f"{reason}; check the path and its permissions.", path=error.filename)
    detail = f"Unexpected {type(error).__name__} ({reason}); rerun with --verbose"
    return (SheetError if path else MapSamError)(f"{detail}, and report the traceback.", path=path)
