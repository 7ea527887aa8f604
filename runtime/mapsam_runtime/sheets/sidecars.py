"""Case-insensitive lookup of a scan's sidecar files."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from mapsam_runtime.sheets.header import TIFF_SIGNATURES, UnsupportedFormatError

_MTIME_TOLERANCE_NS = 3e9  # Some file systems store a directory's mtime to only two seconds.


class DirectoryListing:
    """The file names in one directory."""

    def __init__(self, file_names: Iterable[str]) -> None:
        self._names_by_lower_case: dict[str, list[str]] = {}
        for file_name in file_names:
            self._names_by_lower_case.setdefault(file_name.lower(), []).append(file_name)

    @classmethod
    def from_directory(cls, directory: Path) -> "DirectoryListing":
        with suppress(OSError):
            modified_ns = directory.stat().st_mtime_ns
            if abs(time.time_ns() - modified_ns) > _MTIME_TOLERANCE_NS:
                return _get_cached_listing(directory, modified_ns)
            return cls(os.listdir(directory))
        return cls([])

    def find_sidecars(self, scan_name: str) -> dict[str, str]:
        """Return the sidecar types of `scan_name` by file name, in order of precedence."""
        stem, suffix = os.path.splitext(scan_name)
        short_suffix = f"{suffix[:2]}{suffix[-1:]}w"  # .tif becomes .tfw
        world_suffixes = [short_suffix, f"{suffix}w", ".wld", f"{short_suffix}x"]
        type_by_name = {f"{scan_name}.aux.xml": "aux"}
        type_by_name |= {stem + world_suffix: "world" for world_suffix in world_suffixes}
        for sidecar_type in ("prj", "tab", "points", "json", "map"):
            type_by_name |= {f"{base}.{sidecar_type}": sidecar_type for base in (scan_name, stem)}
        type_by_name |= {f"{scan_name}.aux": "erdas", f"{stem}.aux": "erdas"}
        # If both a.tif and A.tif exist, a sidecar's stem must match in case too.
        is_name_ambiguous = len(self._names_by_lower_case.get(scan_name.lower(), ())) > 1
        sidecars = {}
        for candidate, sidecar_type in type_by_name.items():
            if matches := self._names_by_lower_case.get(candidate.lower()):
                exact_matches = [match for match in matches if match.startswith(stem)]
                if exact_matches or not is_name_ambiguous:
                    sidecars[(exact_matches or matches)[0]] = sidecar_type
        return sidecars


@lru_cache(maxsize=16)
def _get_cached_listing(directory: Path, modified_ns: int) -> DirectoryListing:
    return DirectoryListing(os.listdir(directory))


def validate_raster_sidecars(path: Path) -> None:
    """GDAL opens overview and mask sidecars with any driver, and some drivers use the network."""
    for suffix in (".ovr", ".OVR", ".msk", ".MSK"):
        sidecar = path.with_name(path.name + suffix)
        if os.access(sidecar, os.F_OK):
            if not sidecar.is_file() or not _is_tiff(sidecar):
                raise UnsupportedFormatError("the sidecar is not a TIFF; remove it.", path=sidecar)
            validate_raster_sidecars(sidecar)


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith(TIFF_SIGNATURES)
