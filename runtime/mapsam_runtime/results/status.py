"""Classifies each page in an output directory as completed, failed or waiting."""

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePath
from typing import Literal

from mapsam_runtime.errors import SheetError, describe_cause
from mapsam_runtime.results.edits import is_nonempty_file
from mapsam_runtime.results.failures import Failure, FailureStore
from mapsam_runtime.results.identity import find_moved_directories, has_changed, is_missing
from mapsam_runtime.results.outputs import MASK, RECORD_SUFFIX
from mapsam_runtime.results.record import Record, read_record
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.results.result_index import list_record_names
from mapsam_runtime.results.unfinished_runs import PlannedRun, list_unfinished_runs

type IncompleteStatus = Literal["failed", "waiting"]


@dataclass
class CompletedResult:
    files: ResultFiles
    record: Record
    message: str = ""
    is_from_previous_scan: bool = False  # The scanner has since reused the scan's file name.
    review_priority: float = 0.0  # The estimated number of incorrect pixels
    review_status: str | None = None  # Set by the user

    @property
    def display_name(self) -> str:
        return f"{self.files.name.location.subdirectory}/{self.files.name.page_stem}".lstrip("/")

    @property
    def prefix(self) -> str:
        """The path of the result files relative to the output directory, without their suffix."""
        return f"{self.display_name}.{self.files.name.feature}"


@dataclass(frozen=True)
class IncompleteResult:
    status: IncompleteStatus
    uri: str  # The scan's URI, or the record's path if the record is unreadable
    page: int
    feature: str
    message: str


@dataclass(frozen=True)
class ResultsStatus:
    completed: list[CompletedResult]
    failed: list[IncompleteResult]
    waiting: list[IncompleteResult]
    interrupted_run_starts: list[datetime]  # Includes runs that are still in progress


def read_results_status(output_directory: Path) -> ResultsStatus:
    results, incomplete_results = [], []
    for name in list_record_names(output_directory):
        try:
            files = ResultFiles(output_directory, name)
            results.append(CompletedResult(files, files.record or read_record(files.record_path)))
        except (SheetError, OSError) as error:
            directory = output_directory / name.location.subdirectory
            path = os.fspath(directory / f"{name.prefix}.{RECORD_SUFFIX}")
            is_os_error = isinstance(error, OSError)
            message = f"{path}: {describe_cause(error)}." if is_os_error else str(error)
            failed_result = IncompleteResult("failed", path, name.page, name.feature, message)
            incomplete_results.append(failed_result)

    failures = _filter_failures(FailureStore(output_directory).read_failures(), results)
    incomplete_results += (
        IncompleteResult("failed", failure.uri, page, failure.feature, message)
        for failure in failures
        for page, message in failure.errors.items()
    )
    runs = [run for _, run in list_unfinished_runs(output_directory)]
    incomplete_results += _list_unprocessed_sheets(runs, results, failures)
    superseded_keys = {(result.uri, result.page, result.feature) for result in incomplete_results}
    reusable_paths = {
        result.record.input.path for result in results if result.record.input.is_immutable
    }
    completed_results = []
    for result in results:
        scan, feature = result.record.input, result.files.name.feature
        result.is_from_previous_scan = scan.path in reusable_paths and has_changed(scan)
        key = scan.path, scan.page, feature
        if key in superseded_keys and not result.is_from_previous_scan:
            continue
        if status_and_message := _check_completeness(result):
            status, message = status_and_message
            incomplete_results.append(IncompleteResult(status, *key, message))
            continue
        has_edits = result.files.get_mask_sha256() != result.record.file_hashes.get(MASK.suffix)
        edit_warnings = ["The mask has been edited"] if has_edits else []
        result.message = ". ".join([*result.record.warnings, *edit_warnings])
        completed_results.append(result)
    incomplete_results.sort(key=lambda result: (result.uri, result.page, result.feature))
    failed_results = [result for result in incomplete_results if result.status == "failed"]
    waiting_results = [result for result in incomplete_results if result.status == "waiting"]
    start_times = [run.started_at for run in runs]
    return ResultsStatus(completed_results, failed_results, waiting_results, start_times)


def _filter_failures(failures: list[Failure], results: list[CompletedResult]) -> list[Failure]:
    """Drop each failure whose sheet has moved and has since been processed at its new path."""
    if not any(is_missing(failure.uri) for failure in failures):
        return failures
    directory_moves = {
        find_moved_directories(previous_path, result.record.input.path)
        for result in results
        for previous_path in result.record.input.previous_paths
    }
    attempted_keys = {(result.record.input.path, result.files.name.feature) for result in results}
    attempted_keys |= {(failure.uri, failure.feature) for failure in failures}

    def is_failure_obsolete(failure: Failure) -> bool:
        old_path = PurePath(failure.uri)
        return is_missing(failure.uri) and any(
            (os.fspath(new_root / old_path.relative_to(old_root)), failure.feature)
            in attempted_keys
            for old_root, new_root in directory_moves
            if old_path.is_relative_to(old_root)
        )

    return [failure for failure in failures if not is_failure_obsolete(failure)]


def _list_unprocessed_sheets(
    runs: list[PlannedRun], results: list[CompletedResult], failures: list[Failure]
) -> list[IncompleteResult]:
    """Return the inputs of the unfinished `runs` that have neither a result nor a failure."""
    unprocessed_keys: set[tuple[str, str]] = set()  # URI and feature
    for run in runs:
        processed_keys = {(failure.uri, failure.feature) for failure in failures}
        for result in results:
            scan, feature = result.record.input, result.files.name.feature
            if feature in run.features and run.is_satisfied_by(result.record):
                processed_keys.update((path, feature) for path in (scan.path, *scan.previous_paths))
        planned_keys = {(uri, feature) for uri in run.sheet_uris for feature in run.features}
        unprocessed_keys |= planned_keys - processed_keys
    return [
        IncompleteResult("waiting", uri, 1, feature, f"{uri}: not processed yet.")
        for uri, feature in unprocessed_keys
    ]


def _check_completeness(result: CompletedResult) -> tuple[IncompleteStatus, str] | None:
    """Return the status and the message if `result` is incomplete or stale, else None."""
    files, scan = result.files, result.record.input
    if not is_nonempty_file(files.get_path(MASK)):
        return "failed", f"{files.get_path(MASK)}: the mask is missing; run `infer` again."
    if os.access(files.get_staged_path(RECORD_SUFFIX), os.F_OK):
        return "waiting", f"{scan.path}: the results are partially replaced; run `infer` again."
    if not result.is_from_previous_scan and has_changed(scan):
        return "waiting", f"{scan.path}: the scan has changed; run `infer` again."
    return None
