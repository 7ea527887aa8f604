"""Stitch one feature's predictions for overlapping tiles into rows of uint8 probabilities."""

import numpy as np

from mapsam_runtime.arrays import ROUNDING_OFFSET, Array, to_probabilities, to_probabilities_uint8
from mapsam_runtime.tiling.grid import RowSegment, TileGrid


class Stitcher:
    """Copies each tile's core and discards its margin, for a translation-equivariant network."""

    def __init__(self, grid: TileGrid) -> None:
        self._grid = grid
        self._strip: Array | None = None

    def add_segment(self, segment: RowSegment, predictions: Array) -> Array | None:
        """Return the uint8 rows that `segment` completes, or None before the row's end."""
        orientation, rows, columns = self._grid.orientation, self._grid.rows, self._grid.columns
        row_span, row_core = rows.spans[segment.row], rows.cores[segment.row]
        if self._strip is None:
            self._strip = np.zeros((_get_length(row_core), columns.length), np.uint8)
        for index, tile in zip(segment.columns, predictions, strict=True):
            span, core = columns.spans[index], columns.cores[index]
            stored_shape = _get_length(row_span), _get_length(span)
            height, width = orientation.get_oriented_shape(stored_shape)
            core_window = _to_relative_slice(row_core, row_span), _to_relative_slice(core, span)
            stored_tile = orientation.to_stored(tile[:height, :width])
            self._strip[:, core] = to_probabilities_uint8(stored_tile[core_window])
        if not segment.is_row_end:
            return None
        completed_strip, self._strip = self._strip, None
        return completed_strip


def _get_length(span: slice) -> int:
    return int(span.stop - span.start)


def _to_relative_slice(core: slice, span: slice) -> slice:
    return slice(core.start - span.start, core.stop - span.start)


class Blender:
    """Averages overlapping predictions to avoid seams, for a position-dependent network."""

    def __init__(self, grid: TileGrid) -> None:
        self._grid = grid
        self._accumulator = np.empty((grid.rows.tile_size, grid.columns.length), np.float32)
        self._carried_rows = self._accumulator[:0].copy()  # The overlap with the next grid row
        self._filled_width = 0  # Columns written in the current grid row

    def add_segment(self, segment: RowSegment, predictions: Array) -> Array | None:
        """See `Stitcher.add_segment`."""
        rows = self._grid.rows
        span = rows.spans[segment.row]
        row_sums = self._accumulator[: _get_length(span)]  # Weighted probabilities, from 0 to 255
        for index, tile in zip(segment.columns, to_probabilities(predictions), strict=True):
            self._add_tile(row_sums, index, tile)
        if not segment.is_row_end:
            return None
        row_sums[:, self._filled_width :], self._filled_width = 0, 0

        is_last = segment.row + 1 == len(rows.spans)
        output_height = (span.stop if is_last else rows.spans[segment.row + 1].start) - span.start
        carried_height = len(self._carried_rows)
        for overlap in (slice(carried_height), slice(max(carried_height, output_height), None)):
            row_sums[overlap] *= rows.weights[segment.row][overlap, None]  # Weight 1 elsewhere
        row_sums[:carried_height] += self._carried_rows
        self._carried_rows = row_sums[output_height:].copy()
        strip = np.empty(row_sums[:output_height].shape, np.uint8)
        np.add(row_sums[:output_height], ROUNDING_OFFSET, out=strip, casting="unsafe")
        return strip

    def _add_tile(self, row_sums: Array, index: int, tile: Array) -> None:
        """Accumulate where `tile` overlaps the previous tiles, and overwrite elsewhere."""
        orientation, columns = self._grid.orientation, self._grid.columns
        span, weights = columns.spans[index], columns.weights[index]
        row_sums[:, self._filled_width : span.start] = 0  # Skipped tiles
        target, overlap = row_sums[:, span], max(0, self._filled_width - span.start)
        height, width = orientation.to_oriented(target).shape
        stored_tile = orientation.to_stored(tile[:height, :width])
        target[:, :overlap] += stored_tile[:, :overlap] * (255 * weights[:overlap])
        np.multiply(stored_tile[:, overlap:], 255 * weights[overlap:], out=target[:, overlap:])
        self._filled_width = span.stop
