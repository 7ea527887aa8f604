"""Runs a job in a process pool, for many small sheets, where the interpreter is the bottleneck."""

import multiprocessing
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import batched

from mapsam_edge.common.child_process import initialise_child_process
from mapsam_edge.inference.executors.worker import BackendConfig, process_sheet
from mapsam_edge.inference.job import BatchJob, SheetResults, wait_for_result
from mapsam_edge.inference.segmenter import Segmenter
from mapsam_edge.inputs.discovery import DiscoveredSource, are_small_files
from mapsam_runtime.job.result import Result
from mapsam_runtime.results.result_index import ResultIndex
from mapsam_runtime.sheets.source import Source

MIN_SHEETS_PER_PROCESS = 200  # Below this count, process start-up time exceeds the time saved.
_MAX_PROCESS_COUNT = 8
_CHUNK_SIZE = 32

type _Chunk = list[tuple[DiscoveredSource, list[Source]]]  # Sheets with their same-name sources


def select_process_count(
    segmenters: Sequence[Segmenter], sheets: Sequence[DiscoveredSource]
) -> int:
    """Return 1, unless the networks are small and on the CPU, and `sheets` are many small files."""
    backends = {(segmenter.backend, segmenter.precision) for segmenter in segmenters}
    core_count = min(segmenter.predictor.backend.worker_count for segmenter in segmenters)
    pool_size = min(core_count, _MAX_PROCESS_COUNT, len(sheets) // MIN_SHEETS_PER_PROCESS)
    return pool_size if pool_size > 1 and len(backends) == 1 and are_small_files(sheets) else 1


def run_in_processes(
    job: BatchJob, backend: BackendConfig, sheets: Sequence[DiscoveredSource], process_count: int
) -> SheetResults:
    """Yield each sheet's results in order."""
    result_index = ResultIndex(job.output_directory, [sheet.source for sheet in sheets])
    pending_tasks: deque[tuple[Sequence[DiscoveredSource], Future[list[list[Result]]]]] = deque()

    def pop_results() -> SheetResults:
        chunk_sheets, future = pending_tasks.popleft()
        yield from zip(chunk_sheets, wait_for_result(future), strict=True)

    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(process_count, context, initialise_child_process)
    try:
        for chunk_sheets in batched(sheets, _CHUNK_SIZE):
            chunk = [
                (sheet, result_index.sources_by_name[sheet.source.name]) for sheet in chunk_sheets
            ]
            pending_tasks.append((chunk_sheets, pool.submit(_process_chunk, job, backend, chunk)))
            if len(pending_tasks) > 4 * process_count:
                yield from pop_results()
        while pending_tasks:
            yield from pop_results()
    finally:
        pool.shutdown(cancel_futures=True)


def _process_chunk(job: BatchJob, backend: BackendConfig, chunk: _Chunk) -> list[list[Result]]:
    with ThreadPoolExecutor(2) as pool:  # One thread computes while the other waits for I/O.
        return list(pool.map(lambda item: process_sheet("", job, backend, *item), chunk))
