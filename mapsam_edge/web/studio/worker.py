"""Runs a function in a child process, so that it can be cancelled and never blocks a request."""

import logging
import multiprocessing
import pkgutil
import signal
import threading
import time
import traceback
from contextlib import suppress
from enum import StrEnum, auto
from multiprocessing.connection import Connection, wait

from msgspec import Struct
from msgspec.structs import replace

from mapsam_edge.common.child_process import initialise_child_process
from mapsam_edge.common.progress import estimate_remaining_seconds
from mapsam_runtime.errors import to_user_error

_PROGRESS_INTERVAL_SECONDS = 0.2
_TERMINATE_TIMEOUT_SECONDS = 3


class WorkerState(StrEnum):
    RUNNING = auto()
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()


class TrainingState(StrEnum):
    """The state of incremental training; a superset of `IncrementalStatus`."""

    STARTING = auto()
    TRAINING = auto()
    IDLE = auto()
    INVALID_LABELS = auto()
    PAUSED = auto()  # While a train or infer task is running
    FAILED = auto()
    UNAVAILABLE = auto()  # PyTorch is not installed, or the project is for review only.


class WorkerStatus(Struct, frozen=True):
    task_name: str
    state: WorkerState = WorkerState.RUNNING
    training_state: TrainingState = TrainingState.STARTING  # Set only by the trainer process
    status_message: str = "Starting"
    progress_fraction: float = 0.0
    remaining_seconds: float | None = None
    messages: tuple[str, ...] = ()
    log_lines: tuple[str, ...] = ()  # The client collapses these by default.
    warning: str = ""  # Set if the task completed, but its output requires review
    error_message: str = ""


class StatusReporter:
    """Sends a new `WorkerStatus` from the child process on each change. Thread-safe."""

    def __init__(self, connection: Connection, status: WorkerStatus) -> None:
        self._connection, self._status = connection, status
        self._lock, self._last_report_time = threading.RLock(), 0.0
        self._first_progress: tuple[float, float] | None = None  # Time and fraction

    def update_status(self, **fields: object) -> None:
        with self._lock:
            self._status = replace(self._status, **fields)
            self._connection.send(self._status)

    def report_progress(self, message: str, progress_fraction: float) -> None:
        if (now := time.monotonic()) - self._last_report_time <= _PROGRESS_INTERVAL_SECONDS:
            return
        self._last_report_time = now
        self._first_progress = self._first_progress or (now, progress_fraction)
        start_time, start_fraction = self._first_progress
        self.update_status(
            status_message=message,
            progress_fraction=progress_fraction,
            remaining_seconds=estimate_remaining_seconds(
                now - start_time, start_fraction, progress_fraction, min_increment=0.02
            ),
        )

    def add_messages(self, *messages: str) -> None:
        with self._lock:
            self.update_status(messages=(*self._status.messages, *filter(None, messages)))

    def add_log_lines(self, *log_lines: str) -> None:
        with self._lock:
            self.update_status(log_lines=self._status.log_lines + log_lines)

    def report_failure(self, error: Exception) -> None:
        with self._lock:
            self._connection.send("".join(traceback.format_exception(error)))
            self.update_status(state=WorkerState.FAILED, error_message=str(to_user_error(error)))


class Worker:
    """Calls `entry_point(reporter, *args)`. Only the child imports "module:function"."""

    def __init__(self, task_name: str, entry_point: str, *args: object) -> None:
        self.status, self._is_cancelled = WorkerStatus(task_name), False
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        child_args = sender, self.status, entry_point, *args
        self._process = context.Process(target=_run_child, args=child_args)
        self._process.start()
        sender.close()
        self._thread = threading.Thread(target=self._receive_status, args=[receiver], daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self.status.state is WorkerState.RUNNING

    def stop_process(self) -> None:
        """Terminate the child, and kill it after a timeout; its file writes are atomic."""
        self._is_cancelled = True
        self._process.terminate()
        self._thread.join(_TERMINATE_TIMEOUT_SECONDS)
        self._process.kill()
        self._thread.join()

    def _receive_status(self, connection: Connection) -> None:
        """A final state is published only after the process has exited."""
        status = self.status
        with connection, suppress(EOFError, OSError):
            while status.state is WorkerState.RUNNING:
                self.status = status
                # On Windows, the pipe stays open if the child exits before it inherits its handle.
                wait([connection, self._process.sentinel])
                if not connection.poll():
                    break
                if isinstance(message := connection.recv(), WorkerStatus):
                    status = message
                else:
                    logging.getLogger("mapsam_edge").debug(message)  # A traceback
        self._process.join()
        if self._is_cancelled and status.state is not WorkerState.COMPLETED:
            status = replace(status, state=WorkerState.CANCELLED)
        elif status.state is WorkerState.RUNNING:
            reason = f"Unexpected exit with code {self._process.exitcode}, possibly out of memory"
            status = replace(status, state=WorkerState.FAILED, error_message=f"{reason}; retry.")
        self.status = status


def _run_child(sender: Connection, status: WorkerStatus, entry_point: str, *args: object) -> None:
    initialise_child_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reporter = StatusReporter(sender, status)
    try:
        pkgutil.resolve_name(entry_point)(reporter, *args)
    except KeyboardInterrupt:
        return
    except Exception as error:
        reporter.report_failure(error)
    else:
        reporter.update_status(state=WorkerState.COMPLETED)
