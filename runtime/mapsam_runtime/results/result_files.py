"""The result files of one page and feature, and their transactional replacement.

New files are written to a hidden staging directory and then renamed, the record last. The record
is staged before the first rename, so the next run can complete the commit of a killed process.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from mapsam_runtime.files import hash_file, hash_json, sync_to_disk
from mapsam_runtime.locks import acquire_lock
from mapsam_runtime.results.edits import EditedResultError, is_edited
from mapsam_runtime.results.naming import ResultName, make_name_key
from mapsam_runtime.results.outputs import ALL_SUFFIXES, MASK, RECORD_SUFFIX, Output
from mapsam_runtime.results.record import Record, try_read_record, write_record
from mapsam_runtime.win32 import retry_on_permission_error, to_extended_path

_STAGING_PATH_LENGTH = 45  # Characters in a staged file's path besides the directory and prefix
_SIDECAR_SUFFIXES = {"tif": (".ovr",), "gpkg": ("-wal", "-shm")}


class ResultFiles:
    """Reading needs no lock. Methods that modify files must be called within `lock_results`."""

    def __init__(self, output_directory: Path, name: ResultName) -> None:
        self.name, directory = name, output_directory / name.location.subdirectory
        self.directory = to_extended_path(directory, len(name.prefix) + _STAGING_PATH_LENGTH)
        self._path_prefix = os.path.join(self.directory, name.prefix)
        self.record_path = self.get_path(RECORD_SUFFIX)
        self.record = try_read_record(self.record_path)

    def get_path(self, output: Output | str) -> Path:
        return self.directory / f"{self.name.prefix}.{_to_suffix(output)}"

    def get_staged_path(self, output: Output | str) -> Path:
        return self.staging_directory / _to_suffix(output)

    @cached_property
    def staging_directory(self) -> Path:
        return self.directory / f".{self.name.prefix}.partial"

    @property
    def is_in_use(self) -> bool:
        """True if another process is writing these files, or was killed while writing them."""
        lock_path = _get_lock_path(self.directory, self.name.location.stem)
        return os.access(lock_path, os.F_OK) or os.access(self.staging_directory, os.F_OK)

    def get_mask_sha256(self) -> str:
        """Return the hash of the current mask file, including any user edits."""
        if self.record and self.record.mask_signature == get_size_and_mtime(self.get_path(MASK)):
            return self.record.file_hashes.get(MASK.suffix, "")
        return hash_file(self.get_path(MASK))

    def raise_if_edited(self, suffixes: Iterable[str], new_record: Record | None = None) -> None:
        """Each existing file must match its hash in the current record or in `new_record`."""
        all_hashes = [record.file_hashes for record in (self.record, new_record) if record]
        for suffix in filter(self._has_file, suffixes):
            path = self.get_path(suffix)
            if is_edited(path, {hashes[suffix] for hashes in all_hashes if suffix in hashes}):
                is_in_record = self.record and suffix in self.record.file_hashes
                reason = "has been edited" if is_in_record else "is untracked and may contain edits"
                detail = f"this result {reason}; move it, or replace it with --overwrite."
                raise EditedResultError(detail, path=path)

    def recover_transaction(self, overwrite: bool) -> None:
        """Complete an interrupted transaction if its record was staged; else roll it back."""
        if not self.staging_directory.exists():
            return
        if staged_record := try_read_record(self.get_staged_path(RECORD_SUFFIX)):
            if not overwrite:
                self.raise_if_edited(self._list_replaced_files(staged_record), staged_record)
            self._apply_staged_files(staged_record)
        shutil.rmtree(self.staging_directory)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Stage and commit files within this block. An error before the commit changes nothing."""
        self.staging_directory.mkdir()
        try:
            yield
        finally:
            if not self.get_staged_path(RECORD_SUFFIX).exists():
                shutil.rmtree(self.staging_directory, ignore_errors=True)

    def commit(self, record: Record, overwrite: bool, delete_untracked: bool = False) -> None:
        """Rename the staged files, and delete those that `record` no longer lists.

        `delete_untracked` also deletes files with a result suffix that no record lists.
        """
        untracked_suffixes = self._list_untracked_files(record) if delete_untracked else []
        if not overwrite:
            self.raise_if_edited(self._list_replaced_files(record) + untracked_suffixes, record)
        temp_path = self.get_staged_path("record.partial")
        write_record(temp_path, record)
        for path in self.staging_directory.iterdir():
            sync_to_disk(path)  # After a power failure, the record must not list lost files.
        self._delete_files(untracked_suffixes)
        retry_on_permission_error(lambda: temp_path.replace(self.get_staged_path(RECORD_SUFFIX)))
        self._apply_staged_files(record)

    def delete_all_files(self) -> None:
        self._delete_files([*ALL_SUFFIXES, RECORD_SUFFIX])
        self.record = None

    def _has_file(self, suffix: str) -> bool:
        """Called for many missing files, so this avoids constructing a `Path`."""
        return os.access(f"{self._path_prefix}.{suffix}", os.F_OK)

    def _list_untracked_files(self, new_record: Record) -> list[str]:
        """Ignores .aux.xml files, in which a GIS stores statistics, not user edits."""
        hashes = new_record.file_hashes | (self.record.file_hashes if self.record else {})
        suffixes = (suffix for suffix in ALL_SUFFIXES if not suffix.endswith(".aux.xml"))
        return [suffix for suffix in suffixes if suffix not in hashes and self._has_file(suffix)]

    def _filter_staged_files(self, suffixes: Iterable[str]) -> list[str]:
        staged_suffixes = os.listdir(self.staging_directory)
        return [suffix for suffix in suffixes if suffix in staged_suffixes]

    def _list_dropped_files(self, new_record: Record) -> list[str]:
        suffixes = self.record.file_hashes if self.record else ()
        return [suffix for suffix in suffixes if suffix not in new_record.file_hashes]

    def _list_replaced_files(self, record: Record) -> list[str]:
        return self._filter_staged_files(record.file_hashes) + self._list_dropped_files(record)

    def _apply_staged_files(self, record: Record) -> None:
        self._delete_files(self._list_dropped_files(record))
        for suffix in self._filter_staged_files([*record.file_hashes, RECORD_SUFFIX]):
            self._rename_staged_file(suffix)
        self.record = record

    def _rename_staged_file(self, suffix: str) -> None:
        staged_path = self.get_staged_path(suffix)
        retry_on_permission_error(lambda: staged_path.replace(self.get_path(suffix)))
        self._delete_sidecars(suffix)

    def _delete_files(self, suffixes: Iterable[str]) -> None:
        for suffix in filter(self._has_file, suffixes):
            retry_on_permission_error(self.get_path(suffix).unlink)
            self._delete_sidecars(suffix)

    def _delete_sidecars(self, suffix: str) -> None:
        """A GIS would apply the previous file's overviews and journals to the new file."""
        sidecar_suffixes = _SIDECAR_SUFFIXES.get(suffix.rpartition(".")[2], ())
        self._delete_files(suffix + sidecar_suffix for sidecar_suffix in sidecar_suffixes)


@contextmanager
def lock_results(directory: Path, stem: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Same-name sheets in `directory` share one lock, so that two cannot claim one location."""
    directory = to_extended_path(directory, _STAGING_PATH_LENGTH)
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(_get_lock_path(directory, stem), on_wait):
        yield


def get_size_and_mtime(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_size, stat_result.st_mtime_ns


def _get_lock_path(directory: Path, stem: str) -> Path:
    return directory / f".{hash_json(make_name_key(stem).casefold())[:16]}.lock"


def _to_suffix(output: Output | str) -> str:
    return output if isinstance(output, str) else output.suffix
