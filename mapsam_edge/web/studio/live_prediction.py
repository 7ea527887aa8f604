"""Predictions of the incremental model, computed on demand for the tiles in the viewport."""

import threading
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from mapsam_edge.models.incremental_model import ModelMetadata, load_incremental_model
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.training.prediction import create_sheet_predictor
from mapsam_edge.web.studio.sheet_view import Prediction, SheetView, expand_window, get_tile_window
from mapsam_edge.web.studio.tile_cache import TILE_SHAPE, TILE_SIZE, binarise_tile, downsample_tile
from mapsam_runtime.arrays import Array, pad_array
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.results.result_files import get_size_and_mtime
from mapsam_runtime.tiling.pipeline import predict_image
from mapsam_runtime.tiling.scale import select_scale

MAX_LIVE_ZOOM_LEVEL = 2  # At higher levels, viewport prediction is too slow to be interactive.
_MAX_CACHED_TILE_COUNT = 150  # Summed over the features


class LiveModel:
    """One saved version of the incremental model."""

    def __init__(self, version: str, network: ThinUNet, metadata: ModelMetadata) -> None:
        self.version, self.metadata, self._model = version, metadata, metadata.model
        self.predictor = create_sheet_predictor(network, self._model)
        self._lock = threading.Lock()
        cache_size = _MAX_CACHED_TILE_COUNT // len(self._model.features) + 4
        self._predict_cached_tile = lru_cache(cache_size)(self._predict_tile)

    def get_prediction(self, view: SheetView, feature: str) -> Prediction | None:
        if feature not in self._model.features:
            return None
        feature_index = self._model.features.index(feature)

        def read_probabilities(zoom_level: int, row: int, column: int) -> Array:
            if zoom_level > MAX_LIVE_ZOOM_LEVEL:
                return np.zeros(TILE_SHAPE, np.uint8)
            if not zoom_level:
                with self._lock:  # The overlays of all features request the same tile.
                    return self._predict_cached_tile(view, row, column)[..., feature_index]
            rows, columns = (2 * row, 2 * row + 1), (2 * column, 2 * column + 1)
            tiles = [[read_probabilities(zoom_level - 1, y, x) for x in columns] for y in rows]
            mosaic: Array = np.block(tiles)
            return downsample_tile(binarise_tile(mosaic) if zoom_level == 1 else mosaic)

        scale = select_scale(view.sheet, self._model, SheetOptions())
        geometry_stats = self._model.geometry_stats[feature_index].scale_by(1 / scale.mean)
        return Prediction(read_probabilities, geometry_stats)

    def _predict_tile(self, view: SheetView, row: int, column: int) -> Array:
        """Return uint8 probabilities (TILE_SIZE, TILE_SIZE, features) at zoom level 0."""
        model, tile_window = self.predictor.model, get_tile_window(0, row, column)
        top, left, shape = tile_window.top, tile_window.left, view.sheet.shape
        if min(row, column) < 0 or top >= shape[0] or left >= shape[1]:
            return np.zeros((*TILE_SHAPE, len(model.features)), np.uint8)
        scale = select_scale(view.sheet, self._model, SheetOptions())
        window = expand_window(tile_window, round(32 * model.downsample_factor / scale.mean), shape)
        torch.set_num_threads(1)  # The other cores are reserved for the trainer process.
        probabilities = predict_image(self.predictor, view.read_pixels(window), scale)
        probabilities = probabilities[top - window.top :, left - window.left :]
        return pad_array(probabilities[:TILE_SIZE, :TILE_SIZE], TILE_SHAPE, "constant")


class LiveModelLoader:
    """Reloads the model whenever the trainer process replaces the file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._version = path, threading.Lock(), ""
        self._model: LiveModel | None = None

    def load_model(self) -> LiveModel | None:
        with self._lock:
            try:
                version = str(get_size_and_mtime(self._path)[1])
            except FileNotFoundError:
                return None
            if version != self._version:
                saved_model = load_incremental_model(self._path)
                self._model = saved_model and LiveModel(version, *saved_model)
                self._version = version
            return self._model
