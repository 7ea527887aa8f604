"""Console output and exit statuses."""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import TYPE_CHECKING

from mapsam_edge.common.progress import ProgressCallback, estimate_remaining_seconds
from mapsam_runtime.errors import BackendErrorReason

if TYPE_CHECKING:
    from rich.progress import Progress

    from mapsam_edge.inference.segmenter import Segmenter
    from mapsam_runtime.job.result import Result

LOG_INTERVAL_SECONDS = 30.0
_RESULT_STATUSES, _EXCLUDED_STATUS = ("done", "skipped", "failed"), "left out"  # Public values
_GPU_BACKENDS = ("tensorrt", "onnxruntime-cuda", "torch fp16")
_NO_GPU_REASONS = (BackendErrorReason.NO_GPU, BackendErrorReason.NOT_INSTALLED)

processing_started = threading.Event()  # Set at the command's first progress or output.


class ExitStatus(IntEnum):
    FAILED = 1  # A sheet failed, or the command failed after `processing_started` was set.
    NOT_STARTED = 2
    INTERRUPTED = 130


def print_line(message: str) -> None:
    print(message, flush=True)  # rich's progress bar redirects `print`, but not `click.echo`.


def print_error(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr, flush=True)


def print_progress(message: str) -> None:
    processing_started.set()
    print_line(message)


def print_backend(segmenter: "Segmenter") -> None:
    backend_description = f"{segmenter.backend} {segmenter.precision} on {segmenter.device}"
    print_line(f"{segmenter.model.display_name}: {backend_description}")
    for candidate, error in segmenter.predictor.skipped_backends.items():
        # Most computers have no GPU, so only `info` lists _NO_GPU_REASONS.
        if not (candidate.startswith(_GPU_BACKENDS) and error.reason in _NO_GPU_REASONS):
            print_line(f"  not {candidate}: {error}")


class RunSummary:
    """Prints each result on completion, and the totals at the end."""

    def __init__(self, as_json: bool, is_watching: bool) -> None:
        """With `is_watching`, exclusions are printed immediately, as the run may never end."""
        self._as_json, self._is_watching = as_json, is_watching
        self.status_counts, self._exclusions = Counter[str](), list[str]()
        self._errors: dict[str, None] = {}  # An ordered set

    def add_result(self, result: "Result") -> None:
        processing_started.set()
        self.status_counts[result.status] += 1
        if self._as_json:
            print_line(result.to_json())
        elif result.error and result.error not in self._errors:
            print_error(result.error)
            self._errors[result.error] = None
        elif result.status == "done":
            print_line(f"{_format_sheet_name(result)}: {_format_result(result)}")
        for warning in [] if self._as_json else result.notes or []:
            print_line(f"  {_format_sheet_name(result)}: {warning}.")

    def add_exclusion(self, uri: str, reason: str) -> None:
        self._exclusions.append(f"{uri}: {reason}.")
        if self._as_json:
            print_line(json.dumps({"input": uri, "status": _EXCLUDED_STATUS, "reason": reason}))
        elif self._is_watching:
            print_line(f"{_EXCLUDED_STATUS.capitalize()} {self._exclusions[-1]}")

    def print_totals(self) -> None:
        if self._as_json:
            return
        totals = [f"{self.status_counts[status]} {status}" for status in _RESULT_STATUSES]
        excluded_total = f", {len(self._exclusions)} {_EXCLUDED_STATUS}" if self._exclusions else ""
        print_line(", ".join(totals) + excluded_total)
        for message in [*self._errors, *self._exclusions]:
            print_line(f"  {message}")


def _format_sheet_name(result: "Result") -> str:
    return os.path.basename(result.input) + (f", page {result.page}" if result.page > 1 else "")


def _format_result(result: "Result") -> str:
    assert result.mask and result.scale and result.written
    feature, totals, scale = result.feature, result.totals or {}, result.scale
    foreground_ratio = result.found_share  # The public name of the foreground fraction
    phrases = [f"{feature} on {foreground_ratio:.1%}" if foreground_ratio else f"no {feature}"]
    phrases += [f"{totals[key]:,.0f} {key}" for key in ("lines", "polygons") if totals.get(key)]
    if totals.get("length_m"):
        phrases.append(f"{totals['length_m'] / 1000:,.1f} km")
    if totals.get("area_m2"):
        phrases.append(f"{totals['area_m2'] / 10_000:,.1f} ha")
    path_prefix = str(result.mask).removesuffix("mask.tif")
    summary = f"{', '.join(phrases)}. Wrote {path_prefix}{', .'.join(result.written)}"
    if "mask.tif" not in result.written:
        return summary
    run_info = f"{result.seconds:.1f} s"
    if (scale["x"], scale["y"]) != (1, 1):
        run_info += f"; resampled by {scale['x']:.3g}: {scale['source']}"
    if fit := result.control_points:
        run_info += "; {points} control points, {method}, residual {residual_px:g} px".format(**fit)
    return f"{summary} ({run_info})"


@contextmanager
def show_progress(as_json: bool = False, is_validated: bool = False) -> Iterator[ProgressCallback]:
    """Show a bar on a terminal. Otherwise log to stdout: workflow systems fail on any stderr.

    `is_validated` means that inputs are validated before any progress call, even one with 0.
    """
    bar = _create_progress_bar() if sys.stderr and sys.stderr.isatty() else None
    log_time, logged_progress = time.monotonic(), 0.0

    def report_progress(status_message: str, progress: float) -> None:
        nonlocal log_time, logged_progress
        if progress > 0 or is_validated:
            processing_started.set()
        if bar:
            bar.update(bar.task_ids[0], description=status_message[:60], completed=progress)
        elif not as_json and (log_interval := time.monotonic() - log_time) >= LOG_INTERVAL_SECONDS:
            eta_seconds = estimate_remaining_seconds(log_interval, logged_progress, progress)
            log_time, logged_progress = time.monotonic(), progress
            eta_text = "" if eta_seconds is None else f", about {eta_seconds / 60:,.0f} min left"
            print_line(f"{time.strftime('%T')} {progress:.0%} done{eta_text}: {status_message}")

    with bar or nullcontext():
        yield report_progress


def _create_progress_bar() -> "Progress":
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        speed_estimate_period=600,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("Starting", total=1)
    return bar
