"""The ONNX Runtime backends, for the CPU and for an NVIDIA GPU."""

import platform
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from mapsam_runtime.arrays import Array, pad_array
from mapsam_runtime.backends.interface import CpuBackend, Tensors
from mapsam_runtime.backends.streams import InputTensors, Stages, StreamBackend, get_max_batch_size
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason, OutOfGpuMemoryError
from mapsam_runtime.model import Stage

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def create_sessions(
    bundle: Bundle, precision: str, provider: str, thread_count: int | None
) -> dict[str, onnxruntime.InferenceSession]:
    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or 0
    # Each session has a thread pool, and idle pools must not spin while another session runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {}
    for stage in bundle.stages:
        graph_path = bundle.get_graph_path(stage, precision)
        session = onnxruntime.InferenceSession(
            graph_path, options, [provider], enable_fallback=False
        )
        if provider not in session.get_providers():
            raise BackendError(f"{provider} did not load, as CUDA or cuDNN libraries are missing")
        sessions[stage.name] = session
    return sessions


class OnnxRuntimeBackend(CpuBackend):
    def __init__(self, bundle: Bundle, name: str, precision: str, thread_count: int | None) -> None:
        self.name, self.precision, self.stages = name, precision, bundle.stages
        self._bundle, self._thread_count = bundle, thread_count
        self.version = onnxruntime.__version__
        self.device = f"{platform.machine()} CPU of {platform.node()}"

    def load(self) -> None:
        self._sessions = create_sessions(
            self._bundle, self.precision, CPU_PROVIDER, self._thread_count
        )

    def run_stage(self, stage: Stage, inputs: Tensors, worker_index: int) -> Sequence[Array]:
        return list(self._sessions[stage.name].run(list(stage.outputs), inputs))


class OnnxRuntimeCudaBackend(StreamBackend):
    """Runs the FP16 graphs. Each stage's outputs stay in GPU memory for the next stage."""

    accepts_device_arrays = False
    provider, device_type = CUDA_PROVIDER, "cuda"

    def __init__(self, bundle: Bundle, name: str, precision: str, thread_count: int | None) -> None:
        self.name, self.precision, self.stages = name, precision, bundle.stages
        self._bundle, self._thread_count = bundle, thread_count
        self.version, self.device = onnxruntime.__version__, self._find_device()
        self.configure_batches(bundle.model.tiles, min(8, get_max_batch_size(bundle.model)))

    def _find_device(self) -> str:
        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            message = "this ONNX Runtime has no CUDA provider; replace it with onnxruntime-gpu"
            raise BackendError(message, BackendErrorReason.NOT_INSTALLED)
        from mapsam_runtime.backends.cuda.driver import find_gpu

        gpu = find_gpu()
        gpu.require_cuda_version(int(onnxruntime.cuda_version.split(".")[0]), self.name)
        onnxruntime.preload_dlls()
        return str(gpu)

    def load(self) -> None:
        sessions = create_sessions(self._bundle, self.precision, self.provider, self._thread_count)
        self.streams = [_IoBindingStream(sessions, self.device_type)]

    def create_streams(self) -> None:
        """The stream holds no buffers that depend on the batch size."""

    def synchronise_device(self) -> None:
        """`run_with_iobinding` is synchronous."""


class _IoBindingStream:
    def __init__(self, sessions: dict[str, onnxruntime.InferenceSession], device_type: str) -> None:
        self._sessions, self._device_type = sessions, device_type

    def enqueue(
        self, stages: Stages, inputs: InputTensors, output_names: Sequence[str], batch_size: int
    ) -> None:
        tensors, device_type = {}, self._device_type
        try:
            for name, array in inputs.items():
                batch = np.ascontiguousarray(pad_array(np.asarray(array), [batch_size]))
                tensors[name] = onnxruntime.OrtValue.ortvalue_from_numpy(batch, device_type, 0)
            for stage in stages:
                session = self._sessions[stage.name]
                binding = session.io_binding()
                for name in stage.inputs:
                    binding.bind_ortvalue_input(name, tensors[name])
                for name in stage.outputs:
                    binding.bind_output(name, device_type)
                session.run_with_iobinding(binding)
                tensors.update(zip(stage.outputs, binding.get_outputs(), strict=True))
        except Exception as error:  # ONNX Runtime has no exception class for out-of-memory errors.
            if re.search("Failed to allocate|out of memory|ALLOC_FAILED", str(error)):
                raise OutOfGpuMemoryError from error
            raise
        self._outputs = {name: tensors[name].numpy() for name in output_names}

    def wait_for_outputs(self) -> Mapping[str, Array]:
        return self._outputs
