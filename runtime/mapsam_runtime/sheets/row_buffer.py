"""Buffering and resampling of an image that is streamed as consecutive rows."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import Array
from mapsam_runtime.sheets.source import Window

_OUTPUT_STRIP_HEIGHT = 256
_MAX_FILTER_RADIUS = 3  # Lanczos, the widest filter


class RowBuffer:
    """A sliding buffer of image rows. `row_count` includes the discarded rows."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[int, Array]] = deque()  # (index of the first row, rows)
        self.row_count = 0

    def append(self, rows: Array) -> None:
        self._chunks.append((self.row_count, rows))
        self.row_count += len(rows)

    def discard_before(self, start_row: int) -> None:
        while self._chunks and self._chunks[0][0] + len(self._chunks[0][1]) <= start_row:
            self._chunks.popleft()

    def take_rows(self, start_row: int, stop_row: int) -> Array:
        """Return rows `start_row` to `stop_row` (exclusive), and discard all previous rows."""
        self.discard_before(start_row)
        return self.peek_rows(start_row, stop_row)

    def peek_rows(self, start_row: int, stop_row: int) -> Array:
        slices = [
            rows[max(0, start_row - top) : stop_row - top]
            for top, rows in self._chunks
            if start_row < top + len(rows) and top < stop_row
        ]
        return slices[0] if len(slices) == 1 else np.concatenate(slices)


def crop_windows(strips: Iterator[Array], windows: Sequence[Window]) -> Iterator[Array]:
    """Yield a copy of each window from a streamed image. `windows` must be sorted by `top`."""
    buffer = RowBuffer()
    for top, left, height, width in windows:
        while buffer.row_count < top + height:
            buffer.append(next(strips))
            buffer.discard_before(top)
        yield buffer.take_rows(top, top + height)[:, left : left + width].copy()


class Resampler:
    """Resizes streamed uint8 rows. The output is independent of the input's chunk sizes."""

    def __init__(
        self,
        source_shape: tuple[int, int],
        target_shape: tuple[int, int],
        resampling: Image.Resampling,
    ) -> None:
        self._source_shape, self._target_shape = source_shape, target_shape
        self._resampling, self._buffer, self._next_row = resampling, RowBuffer(), 0

    def resample_rows(self, rows: Array) -> Iterator[Array]:
        if self._source_shape == self._target_shape:
            yield rows
            return
        self._buffer.append(rows)
        (source_height, source_width), (height, width) = self._source_shape, self._target_shape
        radius = math.ceil(_MAX_FILTER_RADIUS * max(1, source_height / height)) + 1
        while (first_row := self._next_row) < height:
            end_row = min(first_row + _OUTPUT_STRIP_HEIGHT, height)
            top, bottom = (row * source_height / height for row in (first_row, end_row))
            start, stop = max(0, int(top) - radius), min(source_height, int(bottom) + radius)
            if stop > self._buffer.row_count:
                return
            bounds = (0, top - start, source_width, bottom - start)
            image = Image.fromarray(self._buffer.take_rows(start, stop))
            self._next_row = end_row
            yield np.array(image.resize((width, end_row - first_row), self._resampling, bounds))
