"""Resolves the location of a sheet's results, which is stable when the sheet moves."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from mapsam_runtime.errors import SheetError
from mapsam_runtime.results import identity
from mapsam_runtime.results.edits import is_nonempty_file
from mapsam_runtime.results.identity import has_changed, has_content, is_missing
from mapsam_runtime.results.naming import OutputLocation, ResultName, make_stem, to_valid_utf8
from mapsam_runtime.results.outputs import MASK
from mapsam_runtime.results.record import InputRecord, Record
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.results.result_index import ResultIndex
from mapsam_runtime.sheets.source import ReadOptions, Source, is_url
from mapsam_runtime.win32 import resolve_real_path

_MOVE_SAMPLE_SIZE = 25  # The number of other sheets checked to detect a moved collection
_MAX_EXHAUSTIVE_CHECKS = 20  # With more same-name records, only likely ones are checked on disk.

type Records = dict[ResultName, Record]


def _is_scan_absent(scan: InputRecord) -> bool:
    return is_missing(scan.path) or has_changed(scan)


class OutputResolver:
    """`subdirectory` is where the results would be written in an empty output directory."""

    def __init__(
        self, index: ResultIndex, source: Source, subdirectory: str, keep_earlier: bool
    ) -> None:
        self._index, self._source, self._keep_earlier = index, source, keep_earlier
        self._subdirectory = to_valid_utf8(subdirectory)
        self._orphaned_locations: set[OutputLocation] = set()  # Masks with corrupt records

    def resolve_files(self, feature: str) -> ResultFiles:
        """Return the files of page 1. Before writing, call this method again under their lock."""
        location = OutputLocation(self._subdirectory, make_stem(self._source.name, feature))
        files = self._open_files(location, feature)
        if files.record and identity.has_signature(self._source, files.record.input):
            return files
        records = self._index.find_same_name_records(self._source.name)
        while True:
            files = self._open_files(self._select_location(feature, records), feature)
            self._index.add_record(files)
            indexed_record = records.pop(files.name, None)
            if files.record is None and indexed_record is None:
                must_keep_mask = self._keep_earlier and is_nonempty_file(files.get_path(MASK))
                if not must_keep_mask or files.staging_directory.exists():
                    return files
                self._orphaned_locations.add(files.name.location)
            elif files.record and indexed_record and files.record.input == indexed_record.input:
                return files
            elif files.record:  # Another process wrote the record after the index was built.
                records[files.name] = files.record

    def _open_files(self, location: OutputLocation, feature: str) -> ResultFiles:
        return ResultFiles(self._index.output_directory, ResultName(location, feature))

    def _select_location(self, feature: str, records: Records) -> OutputLocation:
        feature_records = {name: records[name] for name in records if name.feature == feature}
        if location := self._find_existing_location(feature_records):
            return location
        used_locations = {name.location for name in feature_records} | self._orphaned_locations
        other_records = {
            name: records[name] for name in records if name.location not in used_locations
        }
        if location := self._find_existing_location(other_records):
            return location
        used_locations |= {name.location for name in records}
        candidates = self._generate_locations(feature, records)
        return next(location for location in candidates if location not in used_locations)

    def _find_existing_location(self, records: Records) -> OutputLocation | None:
        records = {
            name: record
            for name, record in records.items()
            if PurePath(record.input.path).name == PurePath(self._source.uri).name
            and (
                self._is_in_subdirectory(name)
                or record.belongs_to_subdirectory(name.location.subdirectory)
            )
        }
        for names in self._generate_candidates(records):
            if names:
                return max(names, key=lambda name: self._score_match(name, records[name])).location
        return None

    def _generate_candidates(self, records: Records) -> Iterator[list[ResultName]]:
        """Yield groups of records that may belong to this source, the most reliable first."""
        source, scans = self._source, {name: record.input for name, record in records.items()}
        same_path_names = [name for name in scans if scans[name].path == source.uri]
        other_path_names = [name for name in scans if scans[name].path != source.uri]
        # Neither moved nor modified
        yield [name for name in same_path_names if has_content(source, scans[name])]
        # Moved to this path
        copy_names = [name for name in other_path_names if has_content(source, scans[name])]
        yield [name for name in copy_names if _is_scan_absent(scans[name])]
        # Rescanned, unless the previous scan is now another input of this run
        is_immutable = any(scans[name].is_immutable for name in same_path_names)
        if can_replace_scan := not (self._keep_earlier or is_immutable):
            yield [
                name for name in same_path_names if not self._is_other_input(scans[name], records)
            ]
        # A copy that would produce identical results
        copy_names = list(filter(self._is_in_subdirectory, copy_names))
        yield [name for name in copy_names if self._has_same_georeferencing(records[name])]
        # Moved to this path and rescanned
        if can_replace_scan and not is_url(source.uri):
            if len(other_path_names) > _MAX_EXHAUSTIVE_CHECKS:
                other_path_names = list(filter(self._matches_source_directory, other_path_names))
            yield [name for name in other_path_names if self._has_moved(name.location, scans[name])]

    def _is_in_subdirectory(self, name: ResultName) -> bool:
        return name.location.subdirectory == self._subdirectory

    def _score_match(self, name: ResultName, record: Record) -> tuple[bool, int]:
        parts = PurePath(record.input.path).parts, PurePath(self._source.uri).parts
        return self._is_in_subdirectory(name), identity.count_common_suffix(*parts)

    def _matches_source_directory(self, name: ResultName) -> bool:
        subdirectory = name.location.subdirectory
        is_path_suffix = PurePath(self._source.uri).parent.as_posix().endswith(f"/{subdirectory}")
        return is_path_suffix or subdirectory in (self._subdirectory, "")

    def _has_same_georeferencing(self, record: Record) -> bool:
        read_options = ReadOptions.from_settings(record.settings)
        return identity.has_georeferencing(self._source, record, read_options)

    def _is_other_input(self, scan: InputRecord, records: Records) -> bool:
        """Return True if another input of this run has the content of `scan`, and no record."""
        scan_keys = {(record.input.path, record.input.sha256) for record in records.values()}
        for source in self._index.sources_by_name.get(self._source.name, ()):
            with suppress(SheetError):
                if (source.uri, scan.sha256) not in scan_keys and has_content(source, scan):
                    return True
        return False

    def _has_moved(self, location: OutputLocation, scan: InputRecord) -> bool:
        """A new batch may reuse every name, so most other sheets must have moved unchanged."""
        if scan.is_immutable:
            return False
        if not is_missing(scan.path):
            return resolve_real_path(Path(scan.path)) == resolve_real_path(Path(self._source.uri))
        old_root, new_root = identity.find_moved_directories(scan.path, self._source.uri)
        is_moved_by_hash = {
            record.input.sha256: identity.has_moved_unchanged(record.input, old_root, new_root)
            for name, record in self._index.find_nearest_records(location, _MOVE_SAMPLE_SIZE)
            if name.location != location
        }
        moved_flags = list(is_moved_by_hash.values())
        return moved_flags.count(True) > moved_flags.count(False)

    def _generate_locations(self, feature: str, records: Records) -> Iterator[OutputLocation]:
        source = self._source
        if (subdirectory := self._index.find_subdirectory(source.uri)) is None:
            subdirectory = self._subdirectory
        yield OutputLocation(subdirectory, make_stem(source.name, feature))
        if all(record.input.path != source.uri for record in records.values()):
            yield OutputLocation(subdirectory, make_stem(source.name, feature, source.uri))
        for attempt_index in itertools.count():
            discriminator = [source.uri, source.sha256, attempt_index]
            yield OutputLocation(subdirectory, make_stem(source.name, feature, discriminator))
