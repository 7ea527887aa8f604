"""An in-memory index of the records in an output directory. The index is never stored."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from mapsam_runtime.errors import SheetError
from mapsam_runtime.results.naming import OutputLocation, ResultName, make_name_key, to_valid_utf8
from mapsam_runtime.results.outputs import RECORD_SUFFIX
from mapsam_runtime.results.record import Record
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.sheets.source import Source, is_url
from mapsam_runtime.win32 import to_extended_path

# Other processes may add results, so the index is rebuilt after one query per this many records.
# The amortised cost per sheet is then independent of the directory's size.
_RECORDS_PER_QUERY = 2

type RecordIterator = Iterator[tuple[ResultName, Record]]


def list_record_names(output_directory: Path, subdirectory: str = "") -> Iterator[ResultName]:
    """Yield the names of all records in `subdirectory`, recursively."""
    try:
        with os.scandir(to_extended_path(output_directory / subdirectory)) as listing:
            entries = list(listing)
    except OSError:
        return
    for entry in entries:
        if entry.name.endswith(RECORD_SUFFIX):
            if name := ResultName.from_record_file_name(subdirectory, entry.name):
                yield name
        elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
            child_directory = f"{subdirectory}/{entry.name}".lstrip("/")
            yield from list_record_names(output_directory, child_directory)


class ResultIndex:
    """Lists the directory and reads records lazily. Thread-safe."""

    def __init__(self, output_directory: Path, sources: Iterable[Source] = ()) -> None:
        """`sources` are all inputs of the run; they are searched for scans that have moved."""
        self.output_directory = output_directory
        self.sources_by_name: dict[str, list[Source]] = {}
        for source in sources:
            self.sources_by_name.setdefault(source.name, []).append(source)
        self._lock = threading.Lock()
        self._queries_until_rebuild = 0
        self._names_by_key: dict[str, set[ResultName]] = {}
        self._names_by_subdirectory: dict[str, list[ResultName]] = {}
        self._records: dict[ResultName, Record | None] = {}
        self._subdirectory_cache: dict[PurePath, str | None] = {}  # By the scan's directory

    def find_same_name_records(self, sheet_name: str) -> dict[ResultName, Record]:
        """Return the records that may belong to a sheet named `sheet_name`."""
        with self._lock:
            self._queries_until_rebuild -= 1
            if self._queries_until_rebuild < 0:
                self._rebuild_index()
            names = sorted(self._names_by_key.get(make_name_key(sheet_name), ()))
        return dict(self._read_records(names))

    def find_subdirectory(self, uri: str) -> str | None:
        """Return the subdirectory for a new sheet at `uri` in the layout of previous runs."""
        if is_url(uri):
            return None
        scan_directory = PurePath(uri).parent
        with self._lock:
            cache = self._subdirectory_cache
            sample_names = [names[0] for names in self._names_by_subdirectory.values()]
        if scan_directory not in cache:
            scan_directories = {
                name.location.subdirectory: PurePath(record.input.path).parent
                for name, record in self._read_records(sample_names)
                if record.belongs_to_subdirectory(name.location.subdirectory)
            }
            cache[scan_directory] = _map_to_subdirectory(scan_directory, scan_directories)
        return cache[scan_directory]

    def find_nearest_records(self, location: OutputLocation, max_count: int) -> RecordIterator:
        """Yield up to `max_count` records, those in the subdirectory of `location` first."""
        with self._lock:
            names = self._names_by_subdirectory.get(location.subdirectory, [])[:max_count]
            for subdirectory, other_names in self._names_by_subdirectory.items():
                if subdirectory != location.subdirectory:
                    names += other_names[: max_count - len(names)]
        return self._read_records(names)

    def add_record(self, files: ResultFiles) -> None:
        """Update the index with the record that `files` has just read or written."""
        name, record = files.name, files.record
        with self._lock:
            names = self._names_by_key.setdefault(make_name_key(name.location.stem), set())
            if record and name not in names:
                names.add(name)
                self._names_by_subdirectory.setdefault(name.location.subdirectory, []).append(name)
            self._records[name] = record

    def _rebuild_index(self) -> None:
        self._names_by_key, self._names_by_subdirectory = {}, {}
        self._records, self._subdirectory_cache = {}, {}
        names = list(list_record_names(self.output_directory))
        for name in names:
            self._names_by_key.setdefault(make_name_key(name.location.stem), set()).add(name)
            self._names_by_subdirectory.setdefault(name.location.subdirectory, []).append(name)
        self._queries_until_rebuild = len(names) // _RECORDS_PER_QUERY

    def _read_records(self, names: list[ResultName]) -> RecordIterator:
        records = self._records
        for name in names:
            if name not in records:
                with suppress(OSError, SheetError):  # A corrupt record fails only its sheet.
                    records[name] = ResultFiles(self.output_directory, name).record
            if record := records.get(name):
                yield name, record


def _map_to_subdirectory(
    new_directory: PurePath, scan_directories: dict[str, PurePath]
) -> str | None:
    scan_roots = []  # The input directories whose layout the output directory mirrors
    for subdirectory, scan_directory in scan_directories.items():
        parts = PurePath(subdirectory).parts
        if scan_directory == new_directory:
            return subdirectory
        if parts and scan_directory.parts[-len(parts) :] == parts:
            scan_roots.append(scan_directory.parents[len(parts) - 1])
    if not (ancestors := [root for root in scan_roots if new_directory.is_relative_to(root)]):
        return None
    deepest_root = max(ancestors, key=lambda root: len(root.parts))
    return to_valid_utf8("/".join(new_directory.relative_to(deepest_root).parts))
