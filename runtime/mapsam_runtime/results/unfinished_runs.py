"""The list of a run's input sheets, stored in the output directory until the run ends."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec import Struct, field

from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.files import atomic_write, hash_json
from mapsam_runtime.options import InferenceSettings
from mapsam_runtime.results.identity import is_missing
from mapsam_runtime.results.record import Record
from mapsam_runtime.results.versioned_json import read_versioned_json, write_versioned_json

_FILE_PATTERN = "unfinished-run-*.json"


class PlannedFeature(Struct, frozen=True):
    bundle_sha256: str
    settings: InferenceSettings


class PlannedRun(Struct, frozen=True):
    started_at: datetime = field(name="started")
    features: dict[str, PlannedFeature]
    sheet_uris: list[str] = field(name="sheets")

    def is_satisfied_by(self, record: Record) -> bool:
        """Return True if `record` has this run's bundle and settings, or is newer than the run."""
        actual = PlannedFeature(record.bundle.sha256, record.settings)
        expected = self.features[record.bundle.feature]
        return actual == expected or record.finished_at > self.started_at


def record_run_start(output_directory: Path, run: PlannedRun) -> None:
    file_name = _FILE_PATTERN.replace("*", hash_json([sorted(run.features), run.sheet_uris])[:8])
    # If the disk is full, each sheet's result reports the error.
    with suppress(InputError), atomic_write(output_directory / file_name) as temp_path:
        write_versioned_json(temp_path, "run", run, version=1)


def record_run_end(output_directory: Path, run: PlannedRun) -> None:
    """Delete the file of `run`, and of each previous run whose sheets and features it covers."""
    completed_uris = set(run.sheet_uris)
    for path, stored_run in list_unfinished_runs(output_directory):
        remaining_uris = (uri for uri in stored_run.sheet_uris if uri not in completed_uris)
        if set(stored_run.features) <= set(run.features) and all(map(is_missing, remaining_uris)):
            with suppress(OSError):
                path.unlink()


def list_unfinished_runs(output_directory: Path) -> Iterator[tuple[Path, PlannedRun]]:
    for path in sorted(output_directory.glob(_FILE_PATTERN)):
        with suppress(OSError, SheetError):
            yield path, read_versioned_json(path, PlannedRun, [])
