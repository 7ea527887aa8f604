"""The base of the GPU backends: batches alternate between streams, so copies overlap compute."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from mapsam_runtime.arrays import Array
from mapsam_runtime.backends.interface import Backend, Tensors
from mapsam_runtime.errors import InputError, OutOfGpuMemoryError
from mapsam_runtime.model import Model, Stage, TileSizes, select_stages

_BATCHES_PER_RUN = 4


@dataclass(frozen=True)
class DeviceArray:
    """A non-owning view of a C-contiguous array in GPU memory."""

    device_pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def from_array(cls, array: Any) -> Self:
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        for axis, stride in enumerate(interface.get("strides") or ()):
            if shape[axis] > 1 and stride != dtype.itemsize * math.prod(shape[axis + 1 :]):
                raise InputError(
                    f"Tiles on the GPU have strides {interface['strides']}; pass a C-contiguous "
                    "array."
                )
        return cls(interface["data"][0], shape, dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data_field = self.device_pointer, False
        return {"data": data_field, "shape": self.shape, "typestr": self.dtype.str, "version": 2}

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start_row, stop_row, _ = rows.indices(self.shape[0])
        device_pointer = self.device_pointer + start_row * (self.nbytes // self.shape[0])
        return DeviceArray(device_pointer, (stop_row - start_row, *self.shape[1:]), self.dtype)


type Stages = Sequence[Stage]
type InputTensors = Mapping[str, Array | DeviceArray]


class Stream(Protocol):
    """A CUDA stream with dedicated input and output buffers."""

    def enqueue(
        self, stages: Stages, inputs: InputTensors, output_names: Sequence[str], batch_size: int
    ) -> None:
        """Queues one batch without blocking. `inputs` may have fewer than `batch_size` rows."""

    def wait_for_outputs(self) -> Mapping[str, Array]:
        """The arrays may have padding rows, and are valid until the next `enqueue`."""


def get_max_batch_size(model: Model) -> int:
    return max(1, min(32, 4_200_000 // model.tiles.largest**2))


def split_into_batches(row_count: int, batch_sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Yields (rows, batch size), with at most 25% padding. `batch_sizes` ascend from 1."""
    start_row = 0
    while start_row < row_count:
        batch_size = max(size for size in batch_sizes if 4 * (row_count - start_row) >= 3 * size)
        yield slice(start_row, min(row_count, start_row + batch_size)), batch_size
        start_row += batch_size


class StreamBackend(Backend):
    """Runs only a few input shapes, so that each is compiled, captured and checked once."""

    accepts_device_arrays = is_checked_on_every_start = True
    streams: Sequence[Stream]
    _enqueued_batch_count = 0

    def configure_batches(self, tile_sizes: TileSizes, max_batch_size: int) -> None:
        self.batch_sizes = sorted({1, max(1, max_batch_size // 4), max_batch_size})
        self.square_tile_sizes = sorted({tile_sizes.default_size, tile_sizes.largest})

    def get_batch_size(self, height: int, width: int) -> int:
        return _BATCHES_PER_RUN * self.batch_sizes[-1]

    def list_check_batch_sizes(self) -> list[int]:
        """Each batch size runs twice on each stream: a direct launch, then a graph replay."""
        return [size for size in self.batch_sizes for _ in range(2 * len(self.streams))]

    @abstractmethod
    def create_streams(self) -> None:
        """Replaces `streams`, which frees the previous streams' buffers."""

    @abstractmethod
    def synchronise_device(self) -> None:
        """Blocks until all GPU operations, including the caller's, have completed."""

    def run(self, inputs: Mapping[str, Array], output_names: Sequence[str]) -> Tensors:
        arrays = {
            name: array if isinstance(array, np.ndarray) else DeviceArray.from_array(array)
            for name, array in inputs.items()
        }
        if any(isinstance(array, DeviceArray) for array in arrays.values()):
            self.synchronise_device()
        while True:
            try:
                return self._run_batches(arrays, output_names)
            except OutOfGpuMemoryError:
                if len(self.batch_sizes) == 1:
                    raise
            self.batch_sizes = self.batch_sizes[:-1]
            self.synchronise_device()
            self.create_streams()

    def _run_batches(self, inputs: InputTensors, output_names: Sequence[str]) -> Tensors:
        stages = select_stages(self.stages, inputs, output_names)
        row_count = next(iter(inputs.values())).shape[0]
        outputs: Tensors = {}
        pending_batches: deque[tuple[Stream, slice]] = deque()

        def collect_oldest_batch() -> None:
            stream, rows = pending_batches.popleft()
            for name, output in stream.wait_for_outputs().items():
                if name not in outputs:
                    outputs[name] = np.empty((row_count, *output.shape[1:]), output.dtype)
                outputs[name][rows] = output[: rows.stop - rows.start]

        for rows, batch_size in split_into_batches(row_count, self.batch_sizes):
            if len(pending_batches) == len(self.streams):
                collect_oldest_batch()
            self._enqueued_batch_count += 1
            stream = self.streams[self._enqueued_batch_count % len(self.streams)]
            batch_inputs = {name: array[rows] for name, array in inputs.items()}
            stream.enqueue(stages, batch_inputs, output_names, batch_size)
            pending_batches.append((stream, rows))
        while pending_batches:
            collect_oldest_batch()
        return outputs
