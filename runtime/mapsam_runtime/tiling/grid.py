"""Split image rows into batches of overlapping tiles."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from mapsam_runtime.arrays import Array, Pixels, pad_array
from mapsam_runtime.model import TileSizes
from mapsam_runtime.sheets.orientation import Orientation
from mapsam_runtime.sheets.row_buffer import RowBuffer

_MAX_PIXEL_COUNT = 16_000_000  # Of the sheet rows buffered for one batch


class TileAxis:
    """The minimum number of evenly spaced tiles that cover `length` pixels."""

    def __init__(self, length: int, sizes: TileSizes, overlap: int, is_flipped: bool) -> None:
        self.length, self._overlap, self._is_flipped = length, overlap, is_flipped
        alignment = 1 if sizes.step == sizes.largest else sizes.step
        extent = math.ceil(length / alignment) * alignment
        tile_count = max(1, math.ceil((extent - overlap) / (sizes.largest - overlap)))
        min_tile_size = math.ceil((extent + (tile_count - 1) * overlap) / tile_count)
        self.tile_size = sizes.round_up_size(min_tile_size)
        last_start = max(0, extent - self.tile_size)
        starts = alignment * np.linspace(0, last_start // alignment, tile_count).round().astype(int)
        # The last tile may extend past the sheet, and its span is then shorter.
        spans = [slice(start, min(length, start + self.tile_size)) for start in starts.tolist()]
        if is_flipped:  # Mirror the spans, so that the tiles equal those of the oriented image.
            spans = [slice(length - span.stop, length - span.start) for span in spans[::-1]]
        self.spans = spans

    @cached_property
    def cores(self) -> list[slice]:
        """The disjoint central range of each tile, bounded by the midpoints of its overlaps."""
        pairs = pairwise(self.spans)
        midpoints = [(left.stop + right.start + self._is_flipped) // 2 for left, right in pairs]
        return [slice(start, stop) for start, stop in pairwise([0, *midpoints, self.length])]

    @cached_property
    def weights(self) -> list[Array]:
        """The blending weights of each tile, which sum to 1 at every pixel."""
        weight_sum, ramps = np.zeros(self.length), []
        for span in self.spans:
            pixel_centres = np.arange(span.stop - span.start) + 0.5
            edge_distances = np.minimum(pixel_centres, pixel_centres[::-1])
            ramps.append(np.minimum(1, edge_distances / max(1, self._overlap)) ** 2)
            weight_sum[span] += ramps[-1]
        pairs = zip(ramps, self.spans, strict=True)
        return [(ramp / weight_sum[span]).astype(np.float32) for ramp, span in pairs]


class TileGrid:
    """The tiles of a sheet, in storage order."""

    def __init__(
        self, shape: tuple[int, int], sizes: TileSizes, overlap: int, orientation: Orientation
    ) -> None:
        self.orientation = orientation
        self.rows, self.columns = (
            TileAxis(length, sizes, overlap, is_flipped)
            for length, is_flipped in zip(shape, orientation.flipped_axes, strict=True)
        )
        stored_tile_shape = self.rows.tile_size, self.columns.tile_size
        self.oriented_tile_shape = orientation.get_oriented_shape(stored_tile_shape)
        self.tile_count = len(self.rows.spans) * len(self.columns.spans)


@dataclass(frozen=True)
class RowSegment:
    """The tiles of one grid row that are in the same batch."""

    row: int
    columns: list[int]
    is_row_end: bool


@dataclass(frozen=True)
class TileBatch:
    """Oriented tiles, in the order of `segments`."""

    segments: list[RowSegment]
    tiles: Pixels

    def split_predictions(self, predictions: Array) -> Iterator[tuple[RowSegment, Array]]:
        for segment in self.segments:
            yield segment, predictions[: len(segment.columns)]
            predictions = predictions[len(segment.columns) :]


class TileBatcher:
    """Fills batches with tiles; one batch may span multiple grid rows."""

    def __init__(self, grid: TileGrid, get_batch_size: Callable[[int, int], int]) -> None:
        self._grid, self._batch_size = grid, get_batch_size(*grid.oriented_tile_shape)
        self.pixels, self.valid_mask = RowBuffer(), RowBuffer()
        self._next_row = 0
        self._start_batch()

    def generate_batches(self, has_valid_mask: bool) -> Iterator[TileBatch]:
        """Yield the buffered rows as batches. If `has_valid_mask`, skip all-invalid tiles."""
        rows, columns = self._grid.rows, self._grid.columns
        for row, row_span in list(enumerate(rows.spans))[self._next_row :]:
            if row_span.stop > self.pixels.row_count:
                return
            self._next_row += 1
            pixels = self.pixels.take_rows(row_span.start, row_span.stop)
            indices = list(range(len(columns.spans)))
            if has_valid_mask:
                valid_columns = self.valid_mask.take_rows(row_span.start, row_span.stop).max(0)
                indices = [index for index in indices if valid_columns[columns.spans[index]].any()]
            while len(indices) > (capacity := self._batch_size - self._tile_count):
                self._add_segment(RowSegment(row, indices[:capacity], is_row_end=False), pixels)
                indices = indices[capacity:]
                yield self._flush_batch()
            self._add_segment(RowSegment(row, indices, is_row_end=True), pixels)
            # Rows stay in memory until their batch is predicted, regardless of their tile count.
            pixel_count = len(self._segments) * rows.tile_size * columns.length
            is_batch_full = self._tile_count == self._batch_size or pixel_count > _MAX_PIXEL_COUNT
            if is_batch_full or self._next_row == len(rows.spans):
                yield self._flush_batch()

    def _add_segment(self, segment: RowSegment, pixels: Pixels) -> None:
        for index in segment.columns:
            tile = self._grid.orientation.to_oriented(pixels[:, self._grid.columns.spans[index]])
            self._tiles[self._tile_count] = pad_array(tile, self._grid.oriented_tile_shape)
            self._tile_count += 1
        self._segments.append(segment)

    def _flush_batch(self) -> TileBatch:
        batch = TileBatch(self._segments, self._tiles[: self._tile_count])
        self._start_batch()
        return batch

    def _start_batch(self) -> None:
        capacity = min(self._batch_size, self._grid.tile_count)
        self._tiles = np.empty((capacity, *self._grid.oriented_tile_shape, 3), np.uint8)
        self._segments: list[RowSegment] = []
        self._tile_count = 0
