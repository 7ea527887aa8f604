"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mapsam_runtime.arrays import Array
from mapsam_runtime.model import Stage, select_stages

type Tensors = dict[str, Array]  # By tensor name


class Backend(ABC):
    """The constructor is cheap and raises `BackendError` on an unsupported machine.

    `load` compiles the graphs. Callers serialise access, so a backend need not be thread-safe.
    """

    name: str
    precision: str
    version: str
    device: str
    stages: Sequence[Stage]
    batch_pixels: int = 4 * 224 * 224  # Preferred number of pixels per call of `run`
    worker_count: int = 1  # Tiles that the CPU processes concurrently
    accepts_device_arrays: bool = False
    # Engines can change after a check result was cached, and on a GPU the check is cheap.
    is_checked_on_every_start: bool = False
    batch_sizes: Sequence[int] = (1,)  # Ascending
    square_tile_sizes: Sequence[int] = ()  # If not empty, only square tiles of these sizes run.

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def run(self, inputs: Mapping[str, Array], output_names: Sequence[str]) -> Tensors:
        """Runs the stages that compute `output_names` from `inputs`, for any batch size."""

    def get_batch_size(self, height: int, width: int) -> int:
        return max(1, self.batch_pixels // (height * width))

    def list_check_batch_sizes(self) -> list[int]:
        """Returns a sequence of batch sizes that exercises every code path of a long job."""
        return []

    def on_check_passed(self) -> None:  # noqa: B027
        """Caches the state that shortens the next start."""

    def rebuild(self) -> bool:
        """Reloads with fallback engines after a failed check. Returns False if there are none."""
        return False


class CpuBackend(Backend):
    """Runs one tile at a time on each worker, for CPU cache locality."""

    @abstractmethod
    def run_stage(self, stage: Stage, inputs: Tensors, worker_index: int) -> Sequence[Array]:
        """Returns `stage.outputs` in order. The arrays are valid until the worker's next run."""

    def run(self, inputs: Mapping[str, Array], output_names: Sequence[str]) -> Tensors:
        stages = select_stages(self.stages, inputs, output_names)
        tile_count = len(next(iter(inputs.values())))
        pending_indices, outputs = iter(range(tile_count)), dict[str, Array]()

        def run_worker(worker_index: int) -> None:
            for index in pending_indices:
                rows = slice(index, index + 1)
                tensors = {name: np.ascontiguousarray(inputs[name][rows]) for name in inputs}
                for stage in stages:
                    stage_inputs = {name: tensors[name] for name in stage.inputs}
                    stage_outputs = self.run_stage(stage, stage_inputs, worker_index)
                    tensors.update(zip(stage.outputs, stage_outputs, strict=True))
                for name in output_names:
                    (tile_output,) = tensors[name]
                    buffer = np.empty((tile_count, *tile_output.shape), tile_output.dtype)
                    outputs.setdefault(name, buffer)[index] = tile_output

        if (worker_count := min(self.worker_count, tile_count)) == 1:
            run_worker(0)
        else:
            with ThreadPoolExecutor(worker_count) as pool:
                list(pool.map(run_worker, range(worker_count)))
        return outputs
