"""A sheet in display orientation: its pyramids, and conversion between coordinate systems.

Display coordinates have their origin at the first stored pixel, so a flipped axis is negative.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import shapely
from PIL import Image

from mapsam_edge.web.studio.tile_cache import TILE_SIZE, PyramidCache, TilePyramid, assemble_window
from mapsam_runtime.arrays import Array
from mapsam_runtime.job.vector_output import open_saved_mask
from mapsam_runtime.model import GeometryStats
from mapsam_runtime.results.outputs import MASK
from mapsam_runtime.results.result_files import get_size_and_mtime
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.sheets.source import Sheet, Window

# Alpha by foreground fraction. The factor 3 keeps thin lines visible at high zoom levels.
_ALPHA_TABLE = bytes(min(150, 3 * value) for value in range(256))


class Prediction(NamedTuple):
    """A model's output for one feature on one sheet."""

    read_probabilities: Callable[[int, int, int], Array]  # (zoom_level, row, column) -> tile
    geometry_stats: GeometryStats | None  # In sheet pixels


class SheetView:
    def __init__(self, sheet_id: str, sheet: Sheet, cache: PyramidCache) -> None:
        self.sheet_id, self.sheet, self._cache = sheet_id, sheet, cache
        self._axis_signs = np.where(sheet.orientation.flipped_axes[::-1], -1, 1)
        self.cache_key = sheet.source.uri, sheet.page, repr(sheet.source.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SheetView) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def get_scan_pyramid(self) -> TilePyramid:
        return self._cache.get_pyramid(
            self.cache_key, self.sheet, lambda: (strip.pixels for strip in self.sheet.read_strips())
        )

    def get_mask_pyramid(self, result: CompletedResult) -> TilePyramid:
        path = result.files.get_path(MASK)
        return self._cache.get_pyramid(
            (path, get_size_and_mtime(path)),
            self.sheet,
            lambda: open_saved_mask(result.files, result.record)[0].read_strips(),
        )

    def read_pixels(self, window: Window) -> Array:
        return assemble_window(window, self.get_scan_pyramid().read_pixels)

    def to_display_geojson(self, geometry: shapely.Geometry) -> dict[str, Any]:
        axes = slice(None, None, -1 if self.sheet.orientation.is_transposed else 1)
        geometry = shapely.transform(geometry, lambda xy: (xy * self._axis_signs)[:, axes].round(2))
        return dict(geometry.__geo_interface__)

    def to_display_bounds(self, window: Window) -> list[float]:
        """Return left, top, right and bottom."""
        geojson = self.to_display_geojson(window_to_polygon(window))
        return list(shapely.geometry.shape(geojson).bounds)

    def to_stored_points(self, display_points: Array) -> Array:
        return self.sheet.orientation.to_stored_points(display_points, (0, 0))

    def to_stored_tile_index(self, x: int, y: int) -> tuple[int, int]:
        """Return the stored row and column of the display tile (`x`, `y`)."""
        column, row = np.floor(self.to_stored_points(np.array([[x + 0.5, y + 0.5]])))[0]
        return int(row), int(column)

    def encode_overlay_png(self, coverage: Array, colour: tuple[int, int, int]) -> bytes:
        image, buffer = Image.fromarray(self.sheet.orientation.to_oriented(coverage)), io.BytesIO()
        image.putpalette([*colour] * 256)
        image.save(buffer, "PNG", compress_level=1, transparency=_ALPHA_TABLE)
        return buffer.getvalue()


def get_tile_window(zoom_level: int, row: int, column: int) -> Window:
    window_size = TILE_SIZE << zoom_level
    return Window(row * window_size, column * window_size, window_size, window_size)


def window_to_polygon(window: Window, inset: int = 0) -> shapely.Polygon:
    top, left, height, width = window
    return shapely.box(left + inset, top + inset, left + width - inset, top + height - inset)


def expand_window(window: Window, margin: int, sheet_shape: tuple[int, int]) -> Window:
    """Add `margin` pixels on each side of `window`, and clip it to `sheet_shape`."""
    top, left = max(0, window.top - margin), max(0, window.left - margin)
    bottom = min(sheet_shape[0], window.top + window.height + margin)
    right = min(sheet_shape[1], window.left + window.width + margin)
    return Window(top, left, bottom - top, right - left)
