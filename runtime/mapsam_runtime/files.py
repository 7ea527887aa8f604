"""File hashing and atomic writes."""

import errno
import hashlib
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mapsam_runtime.errors import InputError, describe_cause, get_write_hint
from mapsam_runtime.locks import acquire_lock
from mapsam_runtime.win32 import retry_on_permission_error, to_extended_path

StrPath = str | os.PathLike[str]


def stat_regular_file(path: StrPath) -> os.stat_result:
    """Raise `OSError` unless `path` is a regular file: opening a pipe could block indefinitely."""
    stat_result = os.stat(path)
    if not stat.S_ISREG(stat_result.st_mode):
        file_type = "a directory" if stat.S_ISDIR(stat_result.st_mode) else "a pipe or a device"
        raise OSError(errno.EINVAL, f"the path is {file_type}, not a file", os.fspath(path))
    return stat_result


def read_file(path: Path) -> bytes:
    stat_regular_file(path)
    return retry_on_permission_error(path.read_bytes)


def hash_file(path: Path) -> str:
    stat_regular_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    """Return the SHA-256 of a JSON-serialisable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def get_hidden_sibling_path(path: Path, infix: str) -> Path:
    """The name is deterministic, so the next run finds the file that a killed process left."""
    return path.with_name(f".{hash_json(path.name)[:12]}.{infix}{path.suffix}")


def sync_to_disk(path: Path) -> None:
    """Flush a file's content, or a directory's entries, for durability after a power failure."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network shares cannot open or sync a directory.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InputError` about `path`."""
    try:
        yield
    except OSError as error:
        detail = f"cannot write to this path ({describe_cause(error)}); {get_write_hint(error)}."
        raise InputError(detail, path=path) from error


def ensure_writable_directory(directory: Path) -> None:
    """Create `directory`, and raise `InputError` if a file cannot be created in it."""
    with translate_write_errors(directory):
        directory = to_extended_path(directory.absolute(), reserved_length=20)
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block succeeds."""
    target_path = to_extended_path(Path(os.path.abspath(path)), reserved_length=30)
    temp_path = get_hidden_sibling_path(target_path, "partial")
    with translate_write_errors(path):
        target_path.parent.mkdir(parents=True, exist_ok=True)
        with acquire_lock(get_hidden_sibling_path(target_path, "lock")):
            temp_path.unlink(missing_ok=True)
            try:
                yield temp_path
                sync_to_disk(temp_path)
                retry_on_permission_error(lambda: temp_path.replace(target_path))
                sync_to_disk(target_path.parent)
            finally:
                temp_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
