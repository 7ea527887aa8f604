"""Batched inference with one network on one backend: uint8 tiles to probabilities."""

import threading
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from mapsam_runtime.arrays import Array, Pixels, Probabilities, pad_array, to_probabilities
from mapsam_runtime.backends.selection import BackendSelection, select_backend
from mapsam_runtime.bundle import ENGINES_DIRECTORY, Bundle
from mapsam_runtime.errors import BackendError, InputError, MapSamError, describe_cause
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME, Model, TileSizes


@dataclass(eq=False)
class _Request:
    tiles: Pixels
    predictions: Array | None = None


class Predictor:
    """Thread-safe. `path` and `sha256` identify the bundle or checkpoint."""

    def __init__(
        self,
        path: Path,
        sha256: str,
        model: Model,
        source: dict[str, Any],
        selection: BackendSelection,
    ) -> None:
        self.path, self.sha256, self.model, self.source = path, sha256, model, source
        self.backend, self.skipped_backends = selection.backend, selection.skipped
        self._backend_lock = threading.Lock()
        self._pending_requests: deque[_Request] = deque()
        # A GPU fills its batches from all sheets. A CPU has lower latency with one sheet at a time.
        self.batches_requests = self.backend.batch_sizes[-1] > 1
        self.sheet_lock = nullcontext() if self.batches_requests else threading.Lock()

    @classmethod
    def open(cls, path: Path, backend: str, precision: str, threads: int | None) -> Self:
        """`path` is a bundle, or an engine file whose parent directory names the backend."""
        if path.suffix == ".engine" and path.parent.parent.name == ENGINES_DIRECTORY:
            if backend == "auto":
                backend = path.parent.name.rpartition("-sm")[0]
            path = path.parents[2]
        bundle = Bundle.open(path)
        selection = select_backend(bundle, backend, precision, threads)
        return cls(path, bundle.sha256, bundle.model, bundle.source, selection)

    def get_batch_size(self, height: int, width: int) -> int:
        return self.backend.get_batch_size(height, width)

    def select_tile_sizes(self, shape: tuple[int, int], overlap: int) -> TileSizes:
        """Returns the model's tile sizes, restricted to one if the backend needs fixed squares."""
        square_sizes = [size for size in self.backend.square_tile_sizes if size >= 2 * overlap]
        if not square_sizes:
            return self.model.tiles
        tile_size = max([square_sizes[0], *(size for size in square_sizes if size <= min(shape))])
        return msgspec.structs.replace(self.model.tiles, smallest=tile_size, largest=tile_size)

    def predict(self, tiles: Pixels) -> Probabilities:
        """uint8 RGB (N, H, W, 3) -> float32 (N, features, H, W)."""
        return to_probabilities(self.predict_raw(tiles))

    def predict_raw(self, tiles: Pixels) -> Array:
        """Same as `predict`, but returns the network's output dtype: float32 or uint8."""
        tile_count, height, width = self._validate_tiles(tiles)
        if not tile_count:
            return np.empty((0, len(self.model.features), height, width), np.float32)
        padded_size = self._get_padded_size(height, width)
        if isinstance(tiles, np.ndarray):
            tiles = pad_array(tiles, (tile_count, *padded_size))
        elif padded_size != (height, width):
            raise InputError(
                f"Tiles on the GPU are {height} x {width} px; pad them to {padded_size[0]} x "
                f"{padded_size[1]} px."
            )
        try:
            predictions = self._run_backend(tiles)
        except (MapSamError, MemoryError):
            raise
        except Exception as error:  # The backend libraries share no exception base class.
            raise BackendError(
                f"{self.path}: {self.backend.name} failed ({describe_cause(error)}); try another "
                "--backend."
            ) from error
        if predictions.dtype != np.uint8 and np.isnan(predictions.max()):
            raise BackendError(
                f"{self.path}: {self.backend.name} {self.backend.precision} returned NaN; use "
                "--precision fp32."
            )
        return predictions.reshape(tile_count, -1, *padded_size)[..., :height, :width]

    def _get_padded_size(self, height: int, width: int) -> tuple[int, int]:
        for tile_size in self.backend.square_tile_sizes:
            if tile_size >= max(height, width):
                return tile_size, tile_size
        return self.model.tiles.round_up_size(height), self.model.tiles.round_up_size(width)

    def _run_backend(self, tiles: Pixels) -> Array:
        """The thread that acquires the backend lock also runs other threads' pending requests."""
        if not (self.batches_requests and isinstance(tiles, np.ndarray)):
            with self._backend_lock:
                return self.backend.run({INPUT_NAME: tiles}, [OUTPUT_NAME])[OUTPUT_NAME]
        request = _Request(tiles)
        self._pending_requests.append(request)
        with self._backend_lock:
            if request.predictions is None:
                self._run_combined_batch(request)
        assert request.predictions is not None
        return request.predictions

    def _run_combined_batch(self, caller_request: _Request) -> None:
        """If the backend raises, the other threads' requests remain pending."""
        self._pending_requests.remove(caller_request)
        batch, tiles = [caller_request], caller_request.tiles
        free_slot_count = self.get_batch_size(*tiles.shape[1:3]) - len(tiles)
        for request in self._pending_requests.copy():
            if request.tiles.shape[1:] == tiles.shape[1:] and len(request.tiles) <= free_slot_count:
                batch.append(request)
                free_slot_count -= len(request.tiles)
        if len(batch) > 1:
            tiles = np.concatenate([request.tiles for request in batch])
        predictions = self.backend.run({INPUT_NAME: tiles}, [OUTPUT_NAME])[OUTPUT_NAME]
        for request in batch:
            request.predictions, predictions = np.split(predictions, [len(request.tiles)])
        for request in batch[1:]:
            self._pending_requests.remove(request)

    def _validate_tiles(self, tiles: Any) -> tuple[int, int, int]:
        """Returns the tile count, height and width."""
        if isinstance(tiles, np.ndarray):
            shape, dtype = tiles.shape, tiles.dtype
        elif interface := getattr(tiles, "__cuda_array_interface__", None):
            if not self.backend.accepts_device_arrays:
                raise InputError(f"{self.backend.name} accepts no GPU arrays; pass a NumPy array.")
            shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        else:
            raise InputError(f"`tiles` is a {type(tiles).__name__}; pass one NumPy array.")
        if dtype != np.uint8:
            raise InputError(f"`tiles` has dtype {dtype}; pass uint8 RGB values from 0 to 255.")
        min_size, max_size = self.model.tiles.smallest, self.model.tiles.largest
        is_rgb_batch = len(shape) == 4 and shape[3] == 3
        if not is_rgb_batch or not all(min_size <= size <= max_size for size in shape[1:3]):
            size_range = " to ".join(map(str, sorted({min_size, max_size})))
            raise InputError(
                f"`tiles` has shape {shape}; pass (N, H, W, 3) with H and W of {size_range}, or "
                "use `segment` for a sheet of any size."
            )
        return shape[0], shape[1], shape[2]
