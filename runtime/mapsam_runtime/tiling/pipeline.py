"""Tiled inference in one pass over a sheet, for any number of networks.

Reading, batching, inference and stitching each run in a thread. The calling thread runs consumers.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from PIL.Image import Resampling

from mapsam_runtime.arrays import Array, Mask, Pixels
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.sheets.orientation import Orientation
from mapsam_runtime.sheets.row_buffer import Resampler, RowBuffer
from mapsam_runtime.sheets.source import Strip
from mapsam_runtime.tiling.grid import RowSegment, TileBatch, TileBatcher, TileGrid
from mapsam_runtime.tiling.prefetch import prefetch_items
from mapsam_runtime.tiling.scale import IDENTITY_SCALE, Scale
from mapsam_runtime.tiling.stitching import Blender, Stitcher

_QUEUE_SIZE = 2


@dataclass(frozen=True)
class PredictedStrip:
    """A strip of the sheet with one feature's prediction."""

    top: int
    pixels: Pixels
    valid_mask: Mask | None
    probabilities_uint8: Array  # Foreground is above 127. 0 outside `valid_mask`.


type StripConsumer = Callable[[PredictedStrip], None]
type _PendingOutput = tuple[StripConsumer, PredictedStrip]
type _InputBatch = tuple[TiledPrediction, TileBatch]
type _OutputBatch = tuple[TiledPrediction, TileBatch, Array]


class _FeatureBuffer(RowBuffer):
    """One feature's uint8 probabilities, stitched and resampled to the sheet's grid."""

    def __init__(self, stitcher: Blender | Stitcher, resampler: Resampler) -> None:
        super().__init__()
        self._stitcher, self._resampler = stitcher, resampler

    def add_segment(self, segment: RowSegment, predictions: Array) -> None:
        if (strip := self._stitcher.add_segment(segment, predictions)) is not None:
            for rows in self._resampler.resample_rows(strip):
                self.append(rows)


class TiledPrediction:
    """One network's pass over a sheet. `consumers` receive their feature's strips in row order."""

    def __init__(
        self,
        predictor: Predictor,
        consumers: Mapping[str, StripConsumer],
        shape: tuple[int, int],
        orientation: Orientation,
        scale: Scale,
        overlap: int,
    ) -> None:
        self.predictor, self._consumers = predictor, consumers
        scaled_shape = scale.scale_shape(shape)
        tile_sizes = predictor.select_tile_sizes(scaled_shape, overlap)
        self._grid = TileGrid(scaled_shape, tile_sizes, overlap, orientation)
        self._pixel_resampler = Resampler(shape, scaled_shape, Resampling.LANCZOS)
        self._mask_resampler = Resampler(shape, scaled_shape, Resampling.BILINEAR)
        self._batcher = TileBatcher(self._grid, predictor.get_batch_size)
        stitcher_class = Blender if predictor.model.tiles.is_fixed else Stitcher
        self._buffers: dict[str, _FeatureBuffer] = {}
        for feature in consumers:
            resampler = Resampler(scaled_shape, shape, Resampling.BILINEAR)
            self._buffers[feature] = _FeatureBuffer(stitcher_class(self._grid), resampler)
        self._pending_strips: list[Strip] = []  # Batched, but not yet predicted
        self._next_top, self.completed_fraction = 0, 0.0
        self.is_single_tile = self._grid.tile_count == 1

    def batch_strip(self, strip: Strip) -> Iterator[TileBatch]:
        self._pending_strips.append(strip)
        for rows in self._pixel_resampler.resample_rows(strip.pixels):
            self._batcher.pixels.append(rows)
        if strip.valid_mask is not None:
            for rows in self._mask_resampler.resample_rows(strip.valid_mask * np.uint8(255)):
                self._batcher.valid_mask.append(rows)
        return self._batcher.generate_batches(has_valid_mask=strip.valid_mask is not None)

    def stitch_batch(self, batch: TileBatch, predictions: Array) -> Iterator[_PendingOutput]:
        """Yield the strips that `batch` completes, each with its consumer."""
        features, grid, strips = self.predictor.model.features, self._grid, self._pending_strips
        for segment, tiles in batch.split_predictions(predictions):
            column_count = len(grid.columns.spans)
            row_fraction = 1 if segment.is_row_end else (segment.columns[-1] + 1) / column_count
            self.completed_fraction = (segment.row + row_fraction) / len(grid.rows.spans)
            for feature, buffer in self._buffers.items():
                buffer.add_segment(segment, tiles[:, features.index(feature)])
        predicted_height = min(buffer.row_count for buffer in self._buffers.values())
        while strips and self._next_top + len(strips[0].pixels) <= predicted_height:
            strip = strips.pop(0)
            top, self._next_top = self._next_top, self._next_top + len(strip.pixels)
            for feature, consumer in self._consumers.items():
                rows = self._buffers[feature].take_rows(top, self._next_top)
                if strip.valid_mask is not None:
                    rows = rows * strip.valid_mask
                yield consumer, PredictedStrip(top, strip.pixels, strip.valid_mask, rows)


def predict_strips(
    strips: Iterable[Strip],
    predictions: Sequence[TiledPrediction],
    on_progress: Callable[[float], None] | None = None,
    use_threads: bool = True,
) -> None:
    def batch_strips(input_strips: Iterator[Strip]) -> Generator[_InputBatch]:
        for strip in input_strips:
            for prediction in predictions:
                for batch in prediction.batch_strip(strip):
                    yield prediction, batch

    def predict_batches(batches: Iterator[_InputBatch]) -> Generator[_OutputBatch]:
        with ExitStack() as locks:
            predictors = {item.predictor for item in predictions if not item.is_single_tile}
            for predictor in sorted(predictors, key=id):
                locks.enter_context(predictor.sheet_lock)
            for prediction, batch in batches:
                yield prediction, batch, prediction.predictor.predict_raw(batch.tiles)

    # For a single tile, no stages overlap, and thread start-up would exceed the inference time.
    is_single_tile = all(prediction.is_single_tile for prediction in predictions)
    queue_size = _QUEUE_SIZE if use_threads and not is_single_tile else 0
    with (
        prefetch_items((strip for strip in strips), queue_size) as input_strips,
        prefetch_items(batch_strips(input_strips), queue_size) as batches,
        prefetch_items(predict_batches(batches), queue_size) as predicted_batches,
        prefetch_items(_stitch_batches(predicted_batches), queue_size) as stitched_batches,
    ):
        for outputs in stitched_batches:
            for consumer, predicted_strip in outputs:
                consumer(predicted_strip)
            if on_progress:
                on_progress(sum(item.completed_fraction for item in predictions) / len(predictions))


def _stitch_batches(predicted_batches: Iterator[_OutputBatch]) -> Generator[list[_PendingOutput]]:
    for prediction, batch, tiles in predicted_batches:
        yield list(prediction.stitch_batch(batch, tiles))


def predict_image(
    predictor: Predictor, pixels: Pixels, scale: Scale = IDENTITY_SCALE, overlap: int | None = None
) -> Array:
    """Return uint8 probabilities (H, W, features) for an oriented in-memory image of any size."""
    overlap = predictor.model.tiles.overlap if overlap is None else overlap
    outputs: list[PredictedStrip] = []
    consumers = dict.fromkeys(predictor.model.features, outputs.append)
    shape = pixels.shape[0], pixels.shape[1]
    prediction = TiledPrediction(predictor, consumers, shape, Orientation(), scale, overlap)
    predict_strips([Strip(pixels, None)], [prediction], use_threads=False)
    return np.dstack([strip.probabilities_uint8 for strip in outputs])
