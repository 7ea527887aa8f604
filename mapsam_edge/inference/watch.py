"""`watch`: inference on new files, by polling, because network shares send no change events."""

import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Unpack

from mapsam_edge.common.docstrings import document_keywords
from mapsam_edge.inference.batch import to_engine_list
from mapsam_edge.inference.executors.local import create_job, run_in_threads
from mapsam_edge.inference.segmenter import Engine, load_segmenter
from mapsam_edge.inputs import discovery
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.files import StrPath
from mapsam_runtime.job.result import Result
from mapsam_runtime.options import SheetKeywords, SheetOptions
from mapsam_runtime.sheets.source import FileSignature

RETRY_SECONDS = 30.0  # After a transient error of a disk, a network share or the GPU


@dataclasses.dataclass
class _FileState:
    signature: FileSignature | None  # None while the file cannot be opened
    due_time: float  # In the clock of `time.monotonic`
    reported_errors: set[str] = dataclasses.field(default_factory=set)

    def report_results(self, results: list[Result], on_result: Callable[[Result], None]) -> None:
        """Call `on_result`, except for repeats of a failed attempt, and schedule any retry."""
        for result in results:
            is_repeat = result.error in self.reported_errors or result.status == "skipped"
            if not (self.reported_errors and is_repeat):
                on_result(result)
        self.reported_errors = {result.error for result in results if result.error}
        should_retry = any(result.may_pass_later for result in results)  # A transient error
        self.due_time = time.monotonic() + RETRY_SECONDS if should_retry else math.inf


@document_keywords(SheetKeywords)
def watch(
    engines: Engine | Sequence[Engine],
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    stop: threading.Event,
    settle: float = 5.0,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    on_result: Callable[[Result], None] = lambda result: None,
    on_left_out: discovery.ExclusionCallback = discovery.log_exclusion,
    **options: Unpack[SheetKeywords],
) -> None:
    """Run `infer` on each new sheet. A reused file name is treated as a different sheet.

    Args:
        engines: One or more bundles, or loaded `Segmenter`s.
        inputs: The directories to watch.
        output: The output directory.
        stop: The function returns when this event is set.
        settle: The number of seconds that a file must stay unchanged before it is processed.
        backend: As for `Segmenter`; applies to engines given as paths.
        precision: "auto", "fp32", "bf16", "fp16" or "int8"; applies like `backend`.
        threads: The number of CPU threads for the network; applies like `backend`.
        on_result: Called with each result on completion.
        on_left_out: Called with the path of each excluded file that may be a scan, and the reason.
    """
    for path in discovery.to_path_list(inputs):
        if not os.path.isdir(path):
            raise InputError("there is no such directory to watch; check the path.", path=path)
    if not 0 < settle < math.inf:
        raise InputError(f"--settle is {settle}; pass a finite number of seconds above 0.")
    sheet_options = dataclasses.replace(SheetOptions(**options), keep_earlier=True)
    engines = to_engine_list(engines)
    segmenters = [load_segmenter(engine, backend, precision, threads) for engine in engines]
    job = create_job(segmenters, Path(output).absolute(), sheet_options)
    scanner = discovery.InputScanner(inputs, on_left_out)
    file_states: dict[str, _FileState] = {}
    while not stop.is_set():
        start_time = time.monotonic()
        due_sheets = _poll_due_sheets(scanner, file_states, settle)
        poll_seconds = time.monotonic() - start_time
        if due_sheets:
            result_stream = run_in_threads(job, segmenters, due_sheets, stop_event=stop)
            for sheet, results in job.track_run(due_sheets, result_stream):
                file_states[sheet.source.uri].report_results(results, on_result)
        # Listing a large network share is slow, so polling takes at most a fifth of the time.
        stop.wait(max(min(settle / 2, 2.0), 4 * poll_seconds))


def _poll_due_sheets(
    scanner: discovery.InputScanner, file_states: dict[str, _FileState], settle_seconds: float
) -> list[discovery.DiscoveredSource]:
    """Update `file_states`, dropping missing files, and return the sheets that are due."""
    due_sheets, previous_states = [], dict(file_states)
    file_states.clear()
    for sheet in scanner.discover_sources():
        try:
            signature = sheet.source.signature
        except SheetError:
            if not os.path.lexists(sheet.source.uri):
                continue
            signature = None
        state = previous_states.get(sheet.source.uri)
        if state is None or state.signature != signature:
            state = _FileState(signature, time.monotonic() + settle_seconds)
        elif state.due_time <= time.monotonic():
            due_sheets.append(sheet)
        file_states[sheet.source.uri] = state
    return due_sheets
