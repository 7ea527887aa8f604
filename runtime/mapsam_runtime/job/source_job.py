"""Processes one source, and returns a result for each page and feature."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.job.failed_results import build_failed_result
from mapsam_runtime.job.page_job import PageJob, ProgressCallback
from mapsam_runtime.job.result import Result
from mapsam_runtime.job.task import Task
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.results.failures import FailureStore
from mapsam_runtime.results.output_resolver import OutputResolver
from mapsam_runtime.results.outputs import ALL_OUTPUTS
from mapsam_runtime.results.result_files import ResultFiles, lock_results
from mapsam_runtime.results.result_index import ResultIndex
from mapsam_runtime.sheets.source import ReadOptions, Source


def segment_source(
    predictors: Sequence[Predictor],
    source: Source,
    result_index: ResultIndex,
    subdirectory: str,
    options: SheetOptions,
    on_progress: ProgressCallback,
) -> list[Result]:
    """Every error becomes a failed result. A new sheet's results are written to `subdirectory`."""
    job = _SourceJob(predictors, source, result_index, subdirectory, options)
    results = job.get_skipped_results() or job.process_pages(on_progress)
    failed_features = {result.feature for result in results if result.error}
    for feature in {result.feature for result in results} - failed_features:
        FailureStore(result_index.output_directory).delete_failure(source.uri, feature)
    return results


def _report_progress(
    on_progress: ProgressCallback, page: int, page_count: int, page_fraction: float
) -> None:
    on_progress((page - 1 + page_fraction) / page_count)


class _SourceJob:
    def __init__(
        self,
        predictors: Sequence[Predictor],
        source: Source,
        result_index: ResultIndex,
        subdirectory: str,
        options: SheetOptions,
    ) -> None:
        self._predictors = {
            feature: predictor for predictor in predictors for feature in predictor.model.features
        }
        self._source, self._index, self._options = source, result_index, options
        self._resolver = OutputResolver(result_index, source, subdirectory, options.keep_earlier)
        self._first_page_files: dict[str, ResultFiles] = {}  # By feature
        self._results: dict[tuple[int, str], Result] = {}  # By page and feature

    def get_skipped_results(self) -> list[Result] | None:
        """Fast path that takes no lock and does not open the scan. None if any output is stale."""
        results = []
        with suppress(Exception):  # `process_pages` encounters the same error, and reports it.
            for feature, predictor in self._predictors.items():
                self._first_page_files[feature] = files = self._resolver.resolve_files(feature)
                if files.record is None:
                    return None
                page_count = files.record.input.page_count
                for page in range(1, page_count + 1):
                    files = self._open_files(feature, page)
                    task = Task(predictor, self._source, files, self._options)
                    if not task.is_up_to_date or files.is_in_use:
                        return None
                    results.append(task.build_result())
                if self._open_files(feature, page_count + 1).record:
                    return None
            return sorted(results, key=lambda result: result.page)
        return None

    def process_pages(self, on_progress: ProgressCallback) -> list[Result]:
        features = list(self._predictors)
        with self._isolate_errors(features, 1), configure_gdal():
            page_count = self._source.page_count
            with self._lock_locations(on_progress):
                for feature in list(self._first_page_files):
                    with self._isolate_errors([feature], 1):
                        self._delete_surplus_pages(page_count, feature)
                for page in range(1, page_count + 1):
                    on_page_progress = partial(_report_progress, on_progress, page, page_count)
                    self._process_page(page, on_page_progress)
        sorted_keys = sorted(self._results, key=lambda key: (key[0], features.index(key[1])))
        return [self._results[key] for key in sorted_keys]

    def _process_page(self, page: int, on_progress: ProgressCallback) -> None:
        tasks: dict[str, Task] = {}
        for feature in self._first_page_files:
            if (page, feature) in self._results:
                continue
            with self._isolate_errors([feature], page):
                files = self._open_files(feature, page)
                files.recover_transaction(self._options.overwrite)
                tasks[feature] = Task(self._predictors[feature], self._source, files, self._options)

        with self._isolate_errors(list(tasks), page):
            errors: dict[Task, Exception] = {}
            if stale_tasks := [task for task in tasks.values() if not task.is_up_to_date]:
                sheet = self._source.open_page(page, ReadOptions.from_settings(self._options))
                errors = PageJob(sheet, stale_tasks, self._options).run_tasks(on_progress)
            for feature, task in tasks.items():
                self._index.add_record(task.files)
                if task in errors:
                    self._record_failure(feature, page, errors[task])
                else:
                    self._results[page, feature] = task.build_result()

    @contextmanager
    def _lock_locations(self, on_progress: ProgressCallback) -> Iterator[None]:
        """Set `_first_page_files`. Until they are locked, another process may claim them."""
        self._resolve_locations(locked_subdirectories=[])
        while True:
            subdirectories = self._list_subdirectories()
            with ExitStack() as lock_stack:
                for subdirectory in subdirectories:  # Sorted, to prevent a deadlock.
                    path, stem = self._index.output_directory / subdirectory, self._source.name
                    lock_stack.enter_context(lock_results(path, stem, lambda: on_progress(0.0)))
                self._resolve_locations(subdirectories)
                if set(self._list_subdirectories()) <= set(subdirectories):
                    yield
                    return

    def _resolve_locations(self, locked_subdirectories: list[str]) -> None:
        self._first_page_files = {}
        for feature in self._predictors:
            if (1, feature) in self._results:  # This feature has already failed.
                continue
            with self._isolate_errors([feature], 1):
                files = self._resolver.resolve_files(feature)
                while (
                    files.name.location.subdirectory in locked_subdirectories
                    and files.staging_directory.exists()
                ):
                    files.recover_transaction(self._options.overwrite)
                    self._index.add_record(files)
                    files = self._resolver.resolve_files(feature)
                self._first_page_files[feature] = files

    def _list_subdirectories(self) -> list[str]:
        all_files = self._first_page_files.values()
        return sorted({files.name.location.subdirectory for files in all_files})

    def _delete_surplus_pages(self, page_count: int, feature: str) -> None:
        """Delete a previous scan's pages after `page_count`: all, or none if one was edited."""
        old_record = self._first_page_files[feature].record
        old_page_count = old_record.input.page_count if old_record else 0
        surplus_files: list[ResultFiles] = []
        while True:
            files = self._open_files(feature, page_count + 1 + len(surplus_files))
            files.recover_transaction(self._options.overwrite)
            if files.record is None and files.name.page > old_page_count:
                break
            surplus_files.append(files)
        if not self._options.overwrite:
            for files in surplus_files:
                files.raise_if_edited(output.suffix for output in ALL_OUTPUTS)
        for files in reversed(surplus_files):
            files.delete_all_files()
            self._index.add_record(files)

    def _open_files(self, feature: str, page: int) -> ResultFiles:
        if page == 1:
            return self._first_page_files[feature]
        result_name = dataclasses.replace(self._first_page_files[feature].name, page=page)
        return ResultFiles(self._index.output_directory, result_name)

    def _record_failure(self, feature: str, page: int, error: Exception) -> None:
        output_directory = self._index.output_directory
        result = build_failed_result(self._source, feature, page, error, output_directory)
        self._results.setdefault((page, feature), result)

    @contextmanager
    def _isolate_errors(self, features: list[str], page: int) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            raise
        except Exception as error:  # Any error fails only these `features` of this `page`.
            for feature in features:
                self._record_failure(feature, page, error)
