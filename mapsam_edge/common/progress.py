"""Progress and message callbacks of long-running functions."""

from collections.abc import Callable

# Receives a status message and the completed fraction of the whole call, from 0 to 1.
type ProgressCallback = Callable[[str, float], None]
type MessageCallback = Callable[[str], None]


def ignore_progress(status_message: str, progress_fraction: float = 0.0) -> None:
    """The default `ProgressCallback` and `MessageCallback`."""


def estimate_remaining_seconds(
    elapsed_seconds: float, start_progress: float, progress: float, min_increment: float = 0.0
) -> float | None:
    """Extrapolate linearly; return None unless `progress` grew by more than `min_increment`."""
    increment = progress - start_progress
    return elapsed_seconds * (1 - progress) / increment if increment > min_increment else None
