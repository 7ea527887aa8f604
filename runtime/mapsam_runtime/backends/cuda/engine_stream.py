"""Running TensorRT engines on one CUDA stream, with intermediate tensors kept in GPU memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from cuda.bindings import driver

from mapsam_runtime.arrays import Array
from mapsam_runtime.backends.cuda.driver import (
    DeviceMemory,
    allocate_pinned_memory,
    register_finaliser,
    unwrap_result,
    use_primary_context,
)
from mapsam_runtime.backends.streams import DeviceArray, InputTensors, Stages
from mapsam_runtime.errors import BackendError
from mapsam_runtime.model import Stage


class EngineStream:
    """`create_context` returns a stage's execution context, with no device memory assigned."""

    def __init__(self, trt: Any, create_context: Callable[[Stage], Any]) -> None:
        self._trt, self._create_context = trt, create_context
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = unwrap_result(driver.cuStreamCreate(flags))
        register_finaliser(self, driver.cuStreamDestroy, self._stream)
        self._runners: dict[object, _FixedShapeRunner] = {}

    def enqueue(
        self, stages: Stages, inputs: InputTensors, output_names: Sequence[str], batch_size: int
    ) -> None:
        input_specs = {
            name: ((batch_size, *array.shape[1:]), array.dtype) for name, array in inputs.items()
        }
        key = tuple(input_specs.items()), tuple(output_names)
        with use_primary_context():
            if key not in self._runners:
                contexts = [(stage, self._create_context(stage)) for stage in stages]
                self._runners[key] = _FixedShapeRunner(
                    self._trt, contexts, input_specs, output_names, self._stream
                )
            self._active_runner = self._runners[key]
            self._active_runner.enqueue(inputs)

    def wait_for_outputs(self) -> Mapping[str, Array]:
        with use_primary_context():
            unwrap_result(driver.cuStreamSynchronize(self._stream))
        return self._active_runner.host_outputs


class _FixedShapeRunner:
    """Contexts and buffers for one input shape. A CUDA graph captures them, so they are fixed."""

    def __init__(
        self,
        trt: Any,
        contexts: Sequence[tuple[Stage, Any]],
        input_specs: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]],
        output_names: Sequence[str],
        stream: Any,
    ) -> None:
        self._contexts, self._stream = contexts, stream
        self._allocations: list[DeviceMemory] = []
        tensors = {name: self._allocate_tensor(*spec) for name, spec in input_specs.items()}
        for stage, context in contexts:
            for name in stage.inputs:
                _check_success(context.set_input_shape(name, tensors[name].shape), stage)
            engine = context.engine
            for name in stage.outputs:
                dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
                tensors[name] = self._allocate_tensor(tuple(context.get_tensor_shape(name)), dtype)
            for name in (*stage.inputs, *stage.outputs):
                device_pointer = tensors[name].device_pointer
                _check_success(context.set_tensor_address(name, device_pointer), stage)
        # The stages run sequentially, so they share one scratch buffer.
        byte_count = max(context.update_device_memory_size_for_shapes() for _, context in contexts)
        scratch_buffer = self._allocate_tensor((byte_count,), np.dtype(np.uint8))
        for _, context in contexts:
            context.set_device_memory(scratch_buffer.device_pointer, byte_count)

        self._tensors, self._launch_count = tensors, 0
        self._host_inputs = {name: _allocate_host_buffer(tensors[name]) for name in input_specs}
        self.host_outputs = {name: _allocate_host_buffer(tensors[name]) for name in output_names}
        self._executable_graph: Any = None

    def enqueue(self, inputs: InputTensors) -> None:
        """The input copy is outside the CUDA graph, so device inputs may be at any address."""
        for name, array in inputs.items():
            if isinstance(array, DeviceArray):
                source_pointer = array.device_pointer
            else:
                self._host_inputs[name][: len(array)] = array
                source_pointer = self._host_inputs[name].ctypes.data
            self._enqueue_copy(self._tensors[name].device_pointer, source_pointer, array.nbytes)
        if self._launch_count == 1:  # The first launch initialises state, and cannot be captured.
            self._capture_graph()
        self._launch_count += 1
        if self._executable_graph is not None:
            unwrap_result(driver.cuGraphLaunch(self._executable_graph, self._stream))
        else:
            self._launch_stages()

    def _allocate_tensor(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        self._allocations.append(DeviceMemory(math.prod(shape) * dtype.itemsize))
        return DeviceArray(self._allocations[-1].device_pointer, shape, dtype)

    def _launch_stages(self) -> None:
        for stage, context in self._contexts:
            _check_success(context.execute_async_v3(int(self._stream)), stage)
        for name, output in self.host_outputs.items():
            device_pointer = self._tensors[name].device_pointer
            self._enqueue_copy(output.ctypes.data, device_pointer, output.nbytes)

    def _enqueue_copy(self, target_pointer: int, source_pointer: int, nbytes: int) -> None:
        unwrap_result(driver.cuMemcpyAsync(target_pointer, source_pointer, nbytes, self._stream))

    def _capture_graph(self) -> None:
        capture_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        unwrap_result(driver.cuStreamBeginCapture(self._stream, capture_mode))
        with suppress(BackendError):  # Some engines cannot be captured; they are launched directly.
            try:
                self._launch_stages()
            finally:
                graph = unwrap_result(driver.cuStreamEndCapture(self._stream))
            self._executable_graph = unwrap_result(driver.cuGraphInstantiate(graph, 0))
            register_finaliser(self, driver.cuGraphExecDestroy, self._executable_graph)
            unwrap_result(driver.cuGraphDestroy(graph))


def _allocate_host_buffer(tensor: DeviceArray) -> Array:
    return allocate_pinned_memory(tensor.nbytes).view(tensor.dtype).reshape(tensor.shape)


def _check_success(succeeded: bool, stage: Stage) -> None:
    if not succeeded:
        raise BackendError(f"TensorRT failed in the {stage.name} stage; try --backend openvino.")
