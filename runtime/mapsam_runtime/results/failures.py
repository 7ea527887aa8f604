"""Failure records, stored for the report in a hidden subdirectory of the output directory."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import hash_json
from mapsam_runtime.results.versioned_json import read_versioned_json, write_versioned_json
from mapsam_runtime.sheets.source import is_url
from mapsam_runtime.win32 import to_extended_path

FAILURES_DIRECTORY = ".failures"
_FORMAT_NAME = "failure note"  # Stored in the header of each file


class Failure(Struct, frozen=True):
    """The errors of the latest attempt to process one source for one feature."""

    uri: str = field(name="input")
    feature: str
    errors: dict[int, str]  # Page number -> message


class FailureStore:
    """Write errors are ignored, because the run summary also lists every failure."""

    def __init__(self, output_directory: Path) -> None:
        self._directory = to_extended_path(
            output_directory / FAILURES_DIRECTORY, reserved_length=40
        )

    def write_failure(self, failure: Failure) -> None:
        with suppress(OSError):
            self._directory.mkdir(exist_ok=True)
            path = self._get_path(failure.uri, failure.feature)
            write_versioned_json(path, _FORMAT_NAME, failure, version=2)

    def delete_failure(self, uri: str, feature: str) -> None:
        with suppress(OSError):
            self._get_path(uri, feature).unlink()
            self._directory.rmdir()  # Succeeds only if the directory is now empty.

    def read_failures(self) -> list[Failure]:
        """Return the unresolved failures. A corrupt file is skipped; the next run rewrites it."""
        failures = []
        for path in self._directory.glob("*.json"):
            with suppress(OSError, SheetError):
                failures.append(read_versioned_json(path, Failure, [_migrate_version_1]))
        return [failure for failure in failures if not _is_resolved(failure.uri)]

    def _get_path(self, uri: str, feature: str) -> Path:
        return self._directory / f"{hash_json([uri, feature])[:32]}.json"


def _migrate_version_1(content: dict[str, Any]) -> None:
    content["errors"] = {"1": content["error"]}


def _is_resolved(uri: str) -> bool:
    """Return True if `uri` is a file that was deleted, or a directory that is readable again."""
    if is_url(uri):
        return False
    if os.path.isdir(uri):
        return os.access(uri, os.R_OK | os.X_OK)
    return os.path.isdir(os.path.dirname(uri)) and not os.path.lexists(uri)
