"""The base class of sources that are one file on a disk or a network share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from mapsam_runtime.errors import (
    AccessError,
    MapSamError,
    SheetError,
    describe_cause,
    is_out_of_memory,
)
from mapsam_runtime.files import StrPath, hash_file, stat_regular_file
from mapsam_runtime.sheets.sidecars import DirectoryListing
from mapsam_runtime.sheets.source import FileSignature, Source
from mapsam_runtime.win32 import to_extended_path, to_plain_path

_MAX_SIDECAR_SUFFIX_LENGTH = 12


class CorruptImageError(SheetError):
    """A file is readable, but cannot be decoded."""


class FileSource(Source):
    def __init__(self, path: StrPath, listing: DirectoryListing | None = None) -> None:
        """Pass the `listing` of the file's directory to avoid reading that directory again."""
        absolute_path = to_plain_path(Path(os.path.abspath(path)))
        self.uri, self.name = os.fspath(absolute_path), absolute_path.name
        self.path = to_extended_path(absolute_path, _MAX_SIDECAR_SUFFIX_LENGTH)
        if listing:
            self.sidecars = listing.find_sidecars(self.name)

    @cached_property
    def sidecars(self) -> dict[str, str]:
        """Sidecar types by file name."""
        return DirectoryListing.from_directory(self.path.parent).find_sidecars(self.name)

    @cached_property
    def signature(self) -> FileSignature:
        with self.translate_os_errors():
            file_stat = stat_regular_file(self.path)
            sidecar_mtimes = {
                file_name.lower(): stat_regular_file(self.path.with_name(file_name)).st_mtime_ns
                for file_name in self.sidecars
            }
        return FileSignature(file_stat.st_size, file_stat.st_mtime_ns, sidecar_mtimes)

    @cached_property
    def sha256(self) -> str:
        with self.translate_os_errors():
            return hash_file(self.path)

    def is_unmodified(self) -> bool:
        with self.translate_os_errors():
            file_stat, signature = stat_regular_file(self.path), self.signature
        return (file_stat.st_size, file_stat.st_mtime_ns) == (signature.size, signature.modified_ns)

    @contextmanager
    def translate_decode_errors(self, display_name: str) -> Iterator[None]:
        """Convert a decoder's exception to `MemoryError`, `AccessError` or `CorruptImageError`."""
        _ = self.signature  # Rejects a named pipe, on which a decoder would block.
        try:
            yield
        except MapSamError:
            raise
        except Exception as error:  # The decoders have no common exception class.
            if is_out_of_memory(error):
                raise MemoryError from error
            # A disconnected network share raises the same exceptions, so read the last byte.
            with self.translate_os_errors(), self.path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                file.read(1)
            reason = f"the image is truncated or corrupt ({describe_cause(error)})"
            message = f"{reason}; copy the file or scan the sheet again."
            raise CorruptImageError(message, path=display_name) from error

    @contextmanager
    def translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = error.filename or self.uri
            reason = f"cannot open the file ({describe_cause(error)})"
            raise AccessError(f"{reason}; check the path and permissions.", path=path) from error
