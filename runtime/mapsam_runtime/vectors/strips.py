"""Single-pass, top-to-bottom access to a sheet's uint8 probabilities."""

from collections.abc import Iterable

from mapsam_runtime.arrays import Array
from mapsam_runtime.sheets.row_buffer import RowBuffer

ERASED_UINT8, ADDED_UINT8 = 0, 255  # The values of pixels that the user erased or added
_STRIP_PIXEL_COUNT = 8_000_000
_RETAINED_ROW_COUNT = 256  # Rows above the last requested strip that can still be read


class StripReader:
    """`strips` are consecutive rows of uint8 probabilities.

    If `has_user_edits`, only user-edited pixels equal `ERASED_UINT8` or `ADDED_UINT8`.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        strips: Iterable[Array],
        strip_height: int | None = None,
        has_user_edits: bool = False,
    ) -> None:
        self.shape, self.has_user_edits = shape, has_user_edits
        self.strip_height = strip_height or 256 * max(2, _STRIP_PIXEL_COUNT // (256 * shape[1]))
        self._strips, self._buffer = iter(strips), RowBuffer()

    def get_row_ranges(self, strip_height: int) -> list[tuple[int, int]]:
        height = self.shape[0]
        return [(top, min(height, top + strip_height)) for top in range(0, height, strip_height)]

    def read_rows(self, top: int, bottom: int) -> Array:
        while self._buffer.row_count < bottom:
            self._buffer.append(next(self._strips))
        self._buffer.discard_before(top - _RETAINED_ROW_COUNT)
        return self._buffer.peek_rows(top, bottom)
