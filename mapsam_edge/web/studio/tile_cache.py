"""Tile pyramids of sheets and masks. Each is decoded once, so all formats pan equally fast."""

import io
import math
import tempfile
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, pad_array
from mapsam_runtime.errors import MapSamError, SheetError, describe_cause
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.sheets.row_buffer import RowBuffer
from mapsam_runtime.sheets.source import Sheet, Window

TILE_SIZE = 512
TILE_SHAPE = TILE_SIZE, TILE_SIZE
_PADDING_COLOUR = 228, 224, 214  # The background of #map in style.css
_MAX_CACHED_PYRAMID_COUNT = 16
_MAX_BUILD_COUNT = 4  # Concurrent builds. Above this limit, the oldest builds are cancelled.

type StripFactory = Callable[[], Iterable[Array]]


class TilePyramid:
    """RGB pixels or uint8 probabilities on the grid of `sheet`, built in a thread.

    Zoom level 0 is full resolution, and each further level halves the size. The tiles are stored
    in an anonymous temporary file, which the system deletes even if the process is killed.
    """

    def __init__(self, sheet: Sheet, read_strips: StripFactory) -> None:
        self.shape, self._orientation = sheet.shape, sheet.orientation
        self.max_zoom_level = max(0, math.ceil(math.log2(max(self.shape) / TILE_SIZE)))
        self.decoded_fraction, self.error_message, self.is_cancelled = 0.0, "", False
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._byte_ranges: dict[tuple[int, int, int], tuple[int, int]] = {}  # Offset and length
        self._buffers = [RowBuffer() for _ in range(self.max_zoom_level + 1)]
        self._next_top_rows = [0] * len(self._buffers)
        self.ready_event = threading.Event()
        threading.Thread(target=self._build_tiles, args=(read_strips,), daemon=True).start()

    def read_encoded_tile(self, zoom_level: int, row: int, column: int) -> bytes | None:
        """RGB tiles are oriented JPEGs. Return None outside the sheet, or for an all-zero mask."""
        self.ready_event.wait()
        if self.error_message:
            raise SheetError(self.error_message)
        if (byte_range := self._byte_ranges.get((zoom_level, row, column))) is None:
            return None
        with self._lock:
            self._file.seek(byte_range[0])
            return self._file.read(byte_range[1])

    def read_probabilities(self, zoom_level: int, row: int, column: int) -> Array:
        """Above zoom level 0, a value is the foreground fraction of the pixel, scaled to 255."""
        if (tile_bytes := self.read_encoded_tile(zoom_level, row, column)) is None:
            return np.zeros(TILE_SHAPE, np.uint8)
        return np.frombuffer(zlib.decompress(tile_bytes), np.uint8).reshape(TILE_SHAPE)

    def read_pixels(self, row: int, column: int) -> Array:
        image = Image.open(io.BytesIO(self.read_encoded_tile(0, row, column) or b""))
        return self._orientation.to_stored(np.asarray(image))

    def _build_tiles(self, read_strips: StripFactory) -> None:
        try:
            with configure_gdal():
                for strip in read_strips():
                    if self.is_cancelled:
                        raise SheetError(f"Over {_MAX_BUILD_COUNT} sheets are loading; retry.")
                    self._append_strip(0, strip)
                    self.decoded_fraction = self._buffers[0].row_count / self.shape[0]
        except MapSamError as error:
            self.error_message = str(error)
        except Exception as error:  # An exception in this thread would reach no caller.
            self.error_message = f"The sheet cannot be displayed ({describe_cause(error)})."
        finally:
            self._buffers.clear()
            self.ready_event.set()

    def _append_strip(self, zoom_level: int, strip: Array) -> None:
        buffer, height = self._buffers[zoom_level], math.ceil(self.shape[0] / 2**zoom_level)
        buffer.append(strip)
        for top in range(self._next_top_rows[zoom_level], height, TILE_SIZE):
            if buffer.row_count < (bottom := min(height, top + TILE_SIZE)):
                break
            self._next_top_rows[zoom_level] += TILE_SIZE
            tile_row, downsampled_tiles = buffer.take_rows(top, bottom), []
            for left in range(0, tile_row.shape[1], TILE_SIZE):
                tile = tile_row[:, left : left + TILE_SIZE]
                self._write_tile((zoom_level, top // TILE_SIZE, left // TILE_SIZE), tile)
                tile = binarise_tile(tile) if tile.ndim == 2 and not zoom_level else tile
                downsampled_tiles.append(downsample_tile(tile))
            if zoom_level < self.max_zoom_level:
                self._append_strip(zoom_level + 1, np.concatenate(downsampled_tiles, 1))

    def _write_tile(self, key: tuple[int, int, int], tile: Array) -> None:
        if tile.ndim == 3:
            if tile.shape[:2] != TILE_SHAPE:
                padded_tile = np.full((*TILE_SHAPE, 3), _PADDING_COLOUR, np.uint8)
                padded_tile[: tile.shape[0], : tile.shape[1]] = tile
                tile = padded_tile
            image, buffer = Image.fromarray(self._orientation.to_oriented(tile)), io.BytesIO()
            image.save(buffer, "JPEG", quality=92, subsampling=0)
            tile_bytes = buffer.getvalue()
        elif tile.any():
            tile_bytes = zlib.compress(pad_array(tile, TILE_SHAPE, "constant").tobytes(), 1)
        else:
            return
        self._byte_ranges[key] = self._file.tell(), len(tile_bytes)
        self._file.write(tile_bytes)


def binarise_tile(probabilities_uint8: Array) -> Array:
    return np.asarray((probabilities_uint8 > THRESHOLD_UINT8) * np.uint8(255))


def downsample_tile(tile: Array) -> Array:
    return np.asarray(Image.fromarray(tile).reduce(2))


def assemble_window(window: Window, read_tile: Callable[[int, int], Array]) -> Array:
    """Crop `window` from the tiles of zoom level 0 that `read_tile(row, column)` returns."""
    top, left, height, width = window
    rows = range(top // TILE_SIZE, math.ceil((top + height) / TILE_SIZE))
    columns = range(left // TILE_SIZE, math.ceil((left + width) / TILE_SIZE))
    mosaic = np.vstack([np.hstack([read_tile(row, column) for column in columns]) for row in rows])
    return mosaic[top % TILE_SIZE :, left % TILE_SIZE :][:height, :width]


class PyramidCache:
    """A least-recently-used cache of pyramids."""

    def __init__(self) -> None:
        self._pyramids: OrderedDict[Hashable, TilePyramid] = OrderedDict()
        self._lock = threading.Lock()

    def get_pyramid(self, key: Hashable, sheet: Sheet, read_strips: StripFactory) -> TilePyramid:
        with self._lock:
            pyramids = self._pyramids
            if key not in pyramids or pyramids[key].is_cancelled:
                pyramids[key] = TilePyramid(sheet, read_strips)
            pyramids.move_to_end(key)
            builds = [pyramid for pyramid in pyramids.values() if not pyramid.ready_event.is_set()]
            for pyramid in builds[:-_MAX_BUILD_COUNT]:
                pyramid.is_cancelled = True
            if len(pyramids) > _MAX_CACHED_PYRAMID_COUNT:
                pyramids.popitem(last=False)
            return pyramids[key]
