"""Workarounds for Windows: the path length limit, and sharing violations on open files."""

import os
import time
from collections.abc import Callable
from pathlib import Path

_EXTENDED_PREFIX, _EXTENDED_UNC_PREFIX = "\\\\?\\", "\\\\?\\UNC\\"
_MAX_PLAIN_PATH_LENGTH = 247  # For a directory; the limit for a file is 259.
_RETRY_TIMEOUT_SECONDS = 2.0


def to_extended_path(path: Path, reserved_length: int = 0) -> Path:
    """Prefix an absolute `path` if its length plus `reserved_length` exceeds the limit."""
    path_string = os.fspath(path)
    is_within_limit = len(path_string) + reserved_length <= _MAX_PLAIN_PATH_LENGTH
    if os.name != "nt" or is_within_limit or path_string.startswith(_EXTENDED_PREFIX):
        return path
    if path_string.startswith("\\\\"):
        return Path(_EXTENDED_UNC_PREFIX + path_string[2:])
    return Path(_EXTENDED_PREFIX + path_string)


def to_plain_path(path: Path) -> Path:
    """Remove the prefix that `to_extended_path` adds, for records and path comparisons."""
    path_string = os.fspath(path)
    if path_string.startswith(_EXTENDED_UNC_PREFIX):
        return Path("\\\\" + path_string.removeprefix(_EXTENDED_UNC_PREFIX))
    has_prefix = path_string.startswith(_EXTENDED_PREFIX)
    return Path(path_string.removeprefix(_EXTENDED_PREFIX)) if has_prefix else path


def resolve_real_path(path: Path) -> str:
    """Resolve symbolic links. Return `path` unchanged if the file system driver cannot."""
    try:
        return os.fspath(to_plain_path(Path(os.path.realpath(to_extended_path(path)))))
    except OSError:
        return os.fspath(path)


def retry_on_permission_error[T](operation: Callable[[], T]) -> T:
    """On Windows, retry while a virus scanner or another process is using or deleting the file."""
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except PermissionError:
            if os.name != "nt" or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
