"""Checks whether a scan matches a record, and whether it has moved."""

import os
from itertools import takewhile
from pathlib import Path, PurePath

from mapsam_runtime.errors import SheetError
from mapsam_runtime.results.record import InputRecord, Record
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.sheets.source import ReadOptions, Source, is_url
from mapsam_runtime.win32 import to_extended_path


def has_signature(source: Source, scan: InputRecord) -> bool:
    return scan.path == source.uri and scan.file_signature == source.signature


def has_content(source: Source, scan: InputRecord) -> bool:
    """Return True if `source` is the recorded `scan`, even if its path or mtime changed."""
    if has_signature(source, scan):
        return True
    return scan.file_signature.size == source.signature.size and scan.sha256 == source.sha256


def has_georeferencing(source: Source, record: Record, read_options: ReadOptions) -> bool:
    sheet = source.open_page(record.input.page, read_options)
    return sheet.georeferencing_sha256 == record.input.georeferencing_sha256


def is_missing(uri: str) -> bool:
    return not is_url(uri) and not os.path.exists(to_extended_path(Path(uri)))


def has_changed(scan: InputRecord) -> bool:
    """Return True if the file at `scan.path` now has other content. A URL is not fetched."""
    try:
        return not is_url(scan.path) and not has_content(create_source(scan.path), scan)
    except SheetError:
        return False


def find_moved_directories(old_uri: str, new_uri: str) -> tuple[PurePath, PurePath]:
    """Return the old and new path of the topmost moved directory above a moved file."""
    old_path, new_path = PurePath(old_uri), PurePath(new_uri)
    depth = count_common_suffix(old_path.parent.parts[1:], new_path.parent.parts[1:])
    return old_path.parents[depth], new_path.parents[depth]


def count_common_suffix(parts: tuple[str, ...], other_parts: tuple[str, ...]) -> int:
    """Return the number of equal trailing components of two paths."""
    part_pairs = zip(reversed(parts), reversed(other_parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], part_pairs)))


def has_moved_unchanged(scan: InputRecord, old_root: PurePath, new_root: PurePath) -> bool | None:
    """Return whether `scan` moved from `old_root` to `new_root` unchanged, or None if unknown."""
    for path in map(PurePath, (scan.path, *scan.previous_paths)):
        if not path.is_relative_to(old_root):
            continue
        new_source = create_source(new_root / path.relative_to(old_root))
        if new_source.uri != scan.path and not is_missing(scan.path):
            return None
        try:
            return new_source.uri == scan.path or has_content(new_source, scan)
        except SheetError:
            return None
    return None
