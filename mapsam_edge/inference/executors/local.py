"""Runs a job in this process, with one thread for each concurrent sheet."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mapsam_edge.inference.job import BatchJob, ModelFile, SheetResults, wait_for_result
from mapsam_edge.inference.segmenter import Segmenter
from mapsam_edge.inputs.discovery import DiscoveredSource, are_small_files
from mapsam_runtime.job.result import Result
from mapsam_runtime.job.source_job import segment_source
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.results.result_index import ResultIndex

_MIN_THREADS = 3  # One sheet is segmented while the next is read and the previous is written.
_MAX_THREADS_FOR_LARGE_SHEETS = 8


def create_job(engines: Sequence[Segmenter], output_root: Path, options: SheetOptions) -> BatchJob:
    models = (ModelFile(engine.path, engine.sha256, engine.model) for engine in engines)
    return BatchJob(tuple(models), output_root, options)


def select_thread_count(segmenters: Sequence[Segmenter], sheets: Sequence[DiscoveredSource]) -> int:
    """A GPU needs more decoding threads, and one thread per batch item for single-tile files."""
    predictors = [segmenter.predictor for segmenter in segmenters]
    if not all(predictor.batches_requests for predictor in predictors):
        return _MIN_THREADS
    if are_small_files(sheets):
        return max(_MIN_THREADS, *(predictor.backend.batch_sizes[-1] for predictor in predictors))
    return min(max(_MIN_THREADS, (os.cpu_count() or 1) // 2), _MAX_THREADS_FOR_LARGE_SHEETS)


def run_in_threads(
    job: BatchJob,
    segmenters: Sequence[Segmenter],
    sheets: Sequence[DiscoveredSource],
    on_progress: Callable[[DiscoveredSource, float], None] = lambda sheet, progress: None,
    stop_event: threading.Event | None = None,
) -> SheetResults:
    """Yield each sheet's results in order. Stopping cancels running sheets and leaves no files."""
    predictors = [segmenter.predictor for segmenter in segmenters]
    result_index = ResultIndex(job.output_directory, [sheet.source for sheet in sheets])
    closed_event = threading.Event()

    def is_stopping() -> bool:
        return closed_event.is_set() or (stop_event is not None and stop_event.is_set())

    def process_sheet(sheet: DiscoveredSource) -> list[Result]:
        def report_progress(progress_fraction: float) -> None:
            if is_stopping():
                raise CancelledError
            on_progress(sheet, progress_fraction)

        if is_stopping():
            raise CancelledError
        subdirectory = sheet.relative_directory
        return segment_source(
            predictors, sheet.source, result_index, subdirectory, job.options, report_progress
        )

    def pop_results() -> SheetResults:
        sheet, future = pending_tasks.popleft()
        with suppress(CancelledError):
            yield sheet, wait_for_result(future)

    pending_tasks: deque[tuple[DiscoveredSource, Future[list[Result]]]] = deque()
    thread_count = select_thread_count(segmenters, sheets)
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            for sheet in sheets:
                if is_stopping():
                    break
                pending_tasks.append((sheet, pool.submit(process_sheet, sheet)))
                if len(pending_tasks) > 4 * thread_count:
                    yield from pop_results()
            while pending_tasks:
                yield from pop_results()
        finally:
            closed_event.set()
