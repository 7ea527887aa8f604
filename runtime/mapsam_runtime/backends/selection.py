"""Backend selection: the fastest backend that runs on this machine and passes the check."""

import importlib.util
import json
import timeit
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mapsam_runtime.arrays import Array, pad_array, to_probabilities
from mapsam_runtime.backends.check import MAX_RELATIVE_ERROR, find_batch_failure, find_check_failure
from mapsam_runtime.backends.cuda.targets import TENSORRT_MODULES
from mapsam_runtime.backends.interface import Backend, Tensors
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.cache import get_cache_directory, read_cache, write_cache
from mapsam_runtime.errors import (
    BackendError,
    BackendErrorReason,
    InputError,
    OutOfGpuMemoryError,
    describe_cause,
)
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME

type _BatchChecks = Sequence[tuple[Array, Array]]  # (tiles, expected probabilities)


@dataclass(frozen=True)
class Candidate:
    name: str
    precision: str
    module_name: str
    class_name: str

    def __str__(self) -> str:
        return f"{self.name} {self.precision}"


_REFERENCE_CANDIDATE = Candidate("openvino", "fp32", "openvino", "OpenVinoBackend")
CANDIDATES = (  # Fastest first
    Candidate("tensorrt", "fp16", "tensorrt", "TensorRtBackend"),
    Candidate("tensorrt-rtx", "fp16", "tensorrt", "TensorRtBackend"),
    Candidate("onnxruntime-cuda", "fp16", "onnxruntime", "OnnxRuntimeCudaBackend"),
    Candidate("openvino", "int8", "openvino", "OpenVinoBackend"),
    Candidate("openvino", "bf16", "openvino", "OpenVinoBackend"),
    _REFERENCE_CANDIDATE,
    Candidate("onnxruntime", "fp32", "onnxruntime", "OnnxRuntimeBackend"),
)


@dataclass(frozen=True)
class BackendSelection:
    backend: Backend  # Loaded and checked
    skipped: dict[str, BackendError]  # The error of each faster candidate, by name


def start_first_available(
    model_path: Path, factories: Mapping[str, Callable[[], Backend]]
) -> BackendSelection:
    """Calls `factories` in order until one raises no `BackendError`."""
    skipped: dict[str, BackendError] = {}
    for name, factory in factories.items():
        try:
            return BackendSelection(factory(), skipped)
        except BackendError as error:
            # A copy, as the traceback would keep the failed backend's memory allocated.
            skipped[name] = last_error = BackendError(str(error), error.reason)
    summary = "; ".join(f"{name}: {failure}" for name, failure in skipped.items())
    message = f"no requested backend starts ({summary}); `mapsam-edge info` lists the usable ones."
    raise BackendError(message, last_error.reason, path=model_path)


def select_backend(
    bundle: Bundle, backend_name: str, precision: str, thread_count: int | None
) -> BackendSelection:
    """Starts the fastest backend matching `backend_name` and `precision`; either may be "auto"."""
    candidates = [
        candidate
        for candidate in CANDIDATES
        if backend_name in ("auto", candidate.name) and precision in ("auto", candidate.precision)
    ]
    if not candidates:
        raise InputError(
            f"There is no --backend {backend_name!r} with --precision {precision!r} for a bundle; "
            f"choose from {', '.join(map(str, CANDIDATES))}."
        )

    def start_candidate(candidate: Candidate) -> Backend:
        backend = start_backend(bundle, candidate, thread_count)
        if candidate.precision == "int8" and precision == "auto":
            alternatives = candidates[candidates.index(candidate) + 1 :]
            _raise_if_slower(bundle, backend, alternatives, thread_count)
        return backend

    factories = {str(candidate): partial(start_candidate, candidate) for candidate in candidates}
    return start_first_available(bundle.path, factories)


def create_backend(bundle: Bundle, candidate: Candidate, thread_count: int | None) -> Backend:
    """Returns a backend that is neither loaded nor checked."""
    if candidate.precision == "int8" and not bundle.has_variant("int8"):
        message = "the bundle has no INT8 graph, which export makes from --samples"
        raise BackendError(message, BackendErrorReason.NO_GRAPH)
    library_module = TENSORRT_MODULES.get(candidate.name)
    if library_module and importlib.util.find_spec(library_module) is None:
        raise BackendError(f"{candidate.name} is not installed", BackendErrorReason.NOT_INSTALLED)
    try:
        module = importlib.import_module(f"{__package__}.{candidate.module_name}")
        backend_class: Callable[..., Backend] = getattr(module, candidate.class_name)
        return backend_class(bundle, candidate.name, candidate.precision, thread_count)
    except ModuleNotFoundError as error:
        name = "cuda-bindings" if error.name in ("cuda", "cuda.bindings") else error.name
        raise BackendError(f"{name} is not installed", BackendErrorReason.NOT_INSTALLED) from error
    except (ImportError, OSError) as error:
        raise BackendError(f"cannot load {candidate.name}: {describe_cause(error)}") from error


def start_backend(bundle: Bundle, candidate: Candidate, thread_count: int | None = None) -> Backend:
    """Loads one backend, and checks it unless a result for this machine is cached."""
    backend = create_backend(bundle, candidate, thread_count)
    cache_path = _get_backend_cache(bundle, backend) / "check.json"
    if _replay_cached_result(cache_path):
        load_and_check(backend, None)
        return backend
    expected = bundle.load_check_tensors()
    failure = load_and_check(backend, expected, _build_size_checks(bundle, backend, expected))
    if failure and backend.is_checked_on_every_start:
        failure += f"; to retry, delete {cache_path.parent}"
    # A GPU failure is cached too, or the engines would be rebuilt on every start.
    if failure or not backend.is_checked_on_every_start:
        _cache_result(cache_path, failure, BackendErrorReason.CHECK_FAILED)
    return backend


def _cache_result(cache_path: Path, failure: str | None, reason: BackendErrorReason) -> None:
    """Caches a success (`failure` is None), or caches the failure with `reason` and raises it."""
    write_cache(cache_path, json.dumps([failure, reason] if failure else []).encode())
    if failure:
        raise BackendError(failure, reason)


def _replay_cached_result(cache_path: Path) -> bool:
    """Returns whether a success is cached. Raises a cached failure, with its reason code."""
    if (content := read_cache(cache_path)) and (failure := json.loads(content)):
        raise BackendError(failure[0], BackendErrorReason(failure[1]))
    return bool(content)


def _build_size_checks(bundle: Bundle, backend: Backend, expected: Tensors) -> _BatchChecks:
    """Pads the check tiles to the backend's other tile sizes, and predicts them in CPU FP32."""
    tiles = expected[INPUT_NAME]
    if not (tile_sizes := sorted(set(backend.square_tile_sizes) - {tiles.shape[1]})):
        return []
    reference = start_backend(bundle, _REFERENCE_CANDIDATE)
    return [
        (batch, to_probabilities(reference.run({INPUT_NAME: batch}, [OUTPUT_NAME])[OUTPUT_NAME]))
        for batch in (pad_array(tiles, (len(tiles), size, size)) for size in tile_sizes)
    ]


def _get_backend_cache(bundle: Bundle, backend: Backend) -> Path:
    key = backend.name, backend.precision, backend.version, backend.device
    return get_cache_directory(bundle.sha256, *key, str(MAX_RELATIVE_ERROR[backend.precision]))


def load_and_check(
    backend: Backend, expected: Tensors | None, size_checks: _BatchChecks = ()
) -> str | None:
    """Returns the check failure remaining after all rebuilds. `expected=None` skips checks."""
    try:
        backend.load()
        while expected is not None:
            if not (failure := _run_checks(backend, expected, size_checks)):
                backend.on_check_passed()
            if not failure or not backend.rebuild():
                return failure
    except Exception as error:  # The backend libraries share no exception base class.
        reason = error.reason if isinstance(error, BackendError) else BackendErrorReason.OTHER
        raise BackendError(describe_cause(error), reason) from error
    return None


def _run_checks(backend: Backend, expected: Tensors, size_checks: _BatchChecks) -> str | None:
    try:
        batch_failures = (find_batch_failure(backend, *check) for check in size_checks)
        return find_check_failure(backend, expected) or next(filter(None, batch_failures), None)
    except (BackendError, RuntimeError) as error:
        # A rebuild may fix a GPU error. CPU and memory errors may be transient: do not cache them.
        if isinstance(error, OutOfGpuMemoryError) or not backend.is_checked_on_every_start:
            raise
        return describe_cause(error)


def _raise_if_slower(
    bundle: Bundle, backend: Backend, alternatives: list[Candidate], thread_count: int | None
) -> None:
    """INT8 loses some accuracy, and on some CPUs is slower than the first usable alternative."""
    cache_path = _get_backend_cache(bundle, backend) / "speed.json"
    if _replay_cached_result(cache_path):
        return
    failure, tile = None, bundle.load_check_tensors()[INPUT_NAME][:1]
    for candidate in alternatives:
        with suppress(BackendError):
            latency = _measure_latency(start_backend(bundle, candidate, thread_count), tile)
            # The margins prevent a transient load spike from being cached permanently.
            if _measure_latency(backend, tile) > 1.2 * latency + 0.01:
                failure = f"INT8 is slower on this CPU than {candidate}"
            break
    _cache_result(cache_path, failure, BackendErrorReason.SLOWER)


def _measure_latency(backend: Backend, tile: Array) -> float:
    return min(
        timeit.repeat(partial(backend.run, {INPUT_NAME: tile}, [OUTPUT_NAME]), number=1, repeat=3)
    )
