"""Execution of PyTorch stages: eagerly on the CPU, or as CUDA graphs on a stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mapsam_export.stages import StageModules, run_stages
from mapsam_runtime.arrays import Array
from mapsam_runtime.backends.streams import InputTensors, Stages
from mapsam_runtime.errors import OutOfGpuMemoryError


class EagerStream:
    """Runs synchronously on the CPU."""

    def __init__(self, modules: StageModules) -> None:
        self._modules = modules

    def enqueue(
        self, stages: Stages, inputs: InputTensors, output_names: Sequence[str], batch_size: int
    ) -> None:
        tensors = {name: torch.from_numpy(np.array(array)) for name, array in inputs.items()}
        tensors = run_stages(stages, self._modules, tensors)
        self._outputs = {name: tensors[name].numpy() for name in output_names}

    def wait_for_outputs(self) -> Mapping[str, Array]:
        return self._outputs


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    pinned_buffers: dict[str, Tensor]


class GraphStream:
    """Compiles and captures each input shape once, and then replays the CUDA graph."""

    def __init__(self, modules: StageModules) -> None:
        self._modules = modules
        self._stream, self._memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: dict[object, _CapturedGraph] = {}

    def enqueue(
        self, stages: Stages, inputs: InputTensors, output_names: Sequence[str], batch_size: int
    ) -> None:
        tile_count = next(iter(inputs.values())).shape[0]
        key = batch_size, *((name, x.shape[1:]) for name, x in inputs.items()), *output_names
        if key not in self._graphs:
            try:
                self._graphs[key] = self._capture_graph(stages, inputs, output_names, batch_size)
            except torch.OutOfMemoryError as error:
                raise OutOfGpuMemoryError from error
        self._active_graph = captured_graph = self._graphs[key]
        with torch.cuda.stream(self._stream):
            for name, array in inputs.items():
                if isinstance(array, np.ndarray):
                    source_tensor = captured_graph.pinned_buffers[name][:tile_count]
                    source_tensor.numpy()[...] = array
                else:
                    source_tensor = torch.as_tensor(array, device="cuda")
                captured_graph.inputs[name][:tile_count].copy_(source_tensor, non_blocking=True)
            captured_graph.graph.replay()
            for name, output in captured_graph.outputs.items():
                host_buffer = captured_graph.pinned_buffers[name][:tile_count]
                host_buffer.copy_(output[:tile_count], non_blocking=True)

    def wait_for_outputs(self) -> Mapping[str, Array]:
        self._stream.synchronize()
        host_buffers = self._active_graph.pinned_buffers
        return {name: host_buffers[name].numpy() for name in self._active_graph.outputs}

    def _capture_graph(
        self, stages: Stages, inputs: InputTensors, output_names: Sequence[str], batch_size: int
    ) -> _CapturedGraph:
        with torch.cuda.stream(self._stream):
            static_inputs = {
                name: torch.from_numpy(np.zeros((batch_size, *array.shape[1:]), array.dtype)).cuda()
                for name, array in inputs.items()
            }
            for _ in range(2):  # Compilation and autotuning cannot run during capture.
                run_stages(stages, self._modules, static_inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory_pool, self._stream, "thread_local"):
            tensors = run_stages(stages, self._modules, static_inputs)
        outputs = {name: tensors[name] for name in output_names}
        pinned_buffers = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            for name, tensor in (static_inputs | outputs).items()
        }
        return _CapturedGraph(graph, static_inputs, outputs, pinned_buffers)
