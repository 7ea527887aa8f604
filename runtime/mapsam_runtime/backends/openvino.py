"""The OpenVINO CPU backend."""

import platform
import threading
from collections.abc import Sequence

import openvino

from mapsam_runtime.arrays import Array
from mapsam_runtime.backends.interface import CpuBackend, Tensors
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason
from mapsam_runtime.model import Stage

_TILES_PER_WORKER = 6  # Per batch; amortises the workers' idle time at the end of a batch.
# OpenVINO's bindings initialise on the first inference, and deadlock if two threads do so at once.
_initialisation_lock = threading.Lock()


class OpenVinoBackend(CpuBackend):
    def __init__(self, bundle: Bundle, name: str, precision: str, thread_count: int | None) -> None:
        self.name, self.precision, self.stages = name, precision, bundle.stages
        self._bundle, self._thread_count = bundle, thread_count
        self._core = core = openvino.Core()
        self._initialised_stages: set[str] = set()
        self._has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "bf16" and not self._has_bf16:
            raise BackendError("this CPU has no BF16 support", BackendErrorReason.UNSUPPORTED_CPU)
        if precision == "int8" and platform.machine().lower() not in ("x86_64", "amd64"):
            raise BackendError("INT8 requires an x86 CPU", BackendErrorReason.UNSUPPORTED_CPU)
        self.version = openvino.__version__
        self.device = core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        if not (tile_sizes := bundle.model.tiles).is_fixed:
            # The thin network's layers are too small to parallelise, so each thread runs a tile.
            self.worker_count = thread_count or core.get_property("CPU", "RANGE_FOR_STREAMS")[1]
            self.batch_pixels = _TILES_PER_WORKER * self.worker_count * tile_sizes.largest**2

    def load(self) -> None:
        self._requests = {stage.name: self._compile_stage(stage) for stage in self.stages}

    def _compile_stage(self, stage: Stage) -> list[openvino.InferRequest]:
        model = self._core.read_model(self._bundle.get_graph_path(stage, self.precision))
        model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in model.inputs})
        use_bf16 = stage.is_compute_heavy and self.precision in ("bf16", "int8") and self._has_bf16
        config = {
            "INFERENCE_PRECISION_HINT": "bf16" if use_bf16 else "f32",
            "INFERENCE_NUM_THREADS": self._thread_count or 0,
            "PERFORMANCE_HINT": "LATENCY",
            # Pinned threads would contend with the I/O threads and with other processes.
            "ENABLE_CPU_PINNING": False,
        }
        if self.worker_count > 1:
            config |= {"NUM_STREAMS": self.worker_count, "INFERENCE_NUM_THREADS": self.worker_count}
        compiled_model = self._core.compile_model(model, "CPU", config)
        return [compiled_model.create_infer_request() for _ in range(self.worker_count)]

    def run_stage(self, stage: Stage, inputs: Tensors, worker_index: int) -> Sequence[Array]:
        if stage.name in self._initialised_stages:
            return self._run_request(stage, inputs, worker_index)
        with _initialisation_lock:
            outputs = self._run_request(stage, inputs, worker_index)
            self._initialised_stages.add(stage.name)
            return outputs

    def _run_request(self, stage: Stage, inputs: Tensors, worker_index: int) -> Sequence[Array]:
        request = self._requests[stage.name][worker_index]
        outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
        return [outputs[name] for name in stage.outputs]
