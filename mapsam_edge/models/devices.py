"""Selection of the PyTorch device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mapsam_edge.common.progress import MessageCallback
from mapsam_runtime.errors import BackendError, BackendErrorReason, InputError, describe_cause


def check_gpu() -> None:
    """Raise `BackendError` unless an operation runs: PyTorch also lists unusable GPUs."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            # PyTorch reports an old driver only in the text of a warning.
            if any("too old" in str(warning.message) for warning in caught_warnings):
                message = "the NVIDIA driver is too old for this PyTorch"
                raise BackendError(message, BackendErrorReason.DRIVER_TOO_OLD)
            raise BackendError("there is no NVIDIA GPU", BackendErrorReason.NO_GPU)
        try:
            _run_gpu_probe()
        except RuntimeError as error:
            message = f"this PyTorch cannot use the NVIDIA GPU ({describe_cause(error)[:120]})"
            raise BackendError(message, BackendErrorReason.UNSUPPORTED_GPU) from error


def _run_gpu_probe() -> None:
    ones = torch.ones(1, 1, 4, 4, device="cuda")
    torch.nn.functional.conv2d(ones @ ones, ones).item()


def select_device(device_name: str, log_message: MessageCallback) -> torch.device:
    if device_name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device must be auto, cpu or cuda; got {device_name!r}.")
    if device_name != "cpu":
        try:
            check_gpu()
            return torch.device("cuda")
        except BackendError as error:
            if device_name == "cuda":
                raise InputError(f"--device cuda failed, as {error}; use --device cpu.") from error
            if error.reason is not BackendErrorReason.NO_GPU:
                log_message(f"Training on the CPU, as {error}.")
    return torch.device("cpu")


@contextmanager
def translate_out_of_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            "The GPU is out of memory; close other programs, or use --device cpu or, for MapSAM, "
            "a smaller --batch."
        ) from error
