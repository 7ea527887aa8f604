"""Detects user edits to result files."""

import os
from collections.abc import Collection
from pathlib import Path

from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import hash_file


class EditedResultError(SheetError):
    """Replacing the result file at `path` would lose a user's edits."""


def is_nonempty_file(path: Path) -> bool:
    """An empty file contains no user edits, so it is treated as missing."""
    try:
        return os.stat(path).st_size > 0
    except FileNotFoundError:
        return False


def is_edited(path: Path, recorded_hashes: Collection[str]) -> bool:
    if not is_nonempty_file(path):
        return False
    # A GIS keeps a GeoPackage's latest edits in its write-ahead log.
    has_wal = path.suffix == ".gpkg" and is_nonempty_file(path.with_name(f"{path.name}-wal"))
    return has_wal or hash_file(path) not in recorded_hashes
