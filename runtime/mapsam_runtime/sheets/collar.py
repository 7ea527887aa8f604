"""Distinguishes a nodata collar from valid map pixels that equal the nodata value.

Warping tools fill the corners around a sheet with black or white, and tag that value as nodata.
A collar is wide and touches the image border; map lines are narrow, and enclose the background.
"""

from collections.abc import Iterable

import numpy as np

from mapsam_runtime.arrays import Array, Mask, pad_array
from mapsam_runtime.sheets.source import Window

_CELL_SIZE = 8  # In pixels; a divisor of STRIP_HEIGHT
_MIN_WIDTH = 5  # In cells: wider than any printed line
_MAX_FOREGROUND_FRACTION = 0.25  # If more of the interior is nodata, nodata is the background.


class Collar:
    """`nodata_strips` mark the pixels that equal the nodata value, from top to bottom."""

    def __init__(self, nodata_strips: Iterable[Mask]) -> None:
        nodata_counts = np.concatenate(list(map(_count_pixels_per_cell, nodata_strips)))
        is_full_cell = nodata_counts == _CELL_SIZE**2
        self._cell_mask, self.is_background_colour = np.zeros_like(is_full_cell), False
        if not is_full_cell.any():
            return
        from scipy import ndimage

        # Pad with collar cells, so that the opening keeps the narrow tip of a wedge.
        padded_mask = np.pad(is_full_cell, _MIN_WIDTH, constant_values=1)
        eroded_mask = ndimage.minimum_filter(padded_mask, _MIN_WIDTH)
        components, _ = ndimage.label(ndimage.maximum_filter(eroded_mask, _MIN_WIDTH))
        is_collar = (components == components[0, 0])[_MIN_WIDTH:-_MIN_WIDTH, _MIN_WIDTH:-_MIN_WIDTH]
        interior_counts = nodata_counts[~is_collar]
        nodata_fraction = interior_counts.mean() / _CELL_SIZE**2 if interior_counts.size else 0
        self.is_background_colour = bool(nodata_fraction > _MAX_FOREGROUND_FRACTION)
        # Dilate, as the cells on the collar's boundary are only partly nodata.
        self._cell_mask = ndimage.maximum_filter(is_collar, 5)

    def compute_valid_mask(self, nodata_mask: Mask, window: Window, downsample_factor: int) -> Mask:
        """Return False for the pixels of `nodata_mask` that are inside the collar."""
        rows = (window.top + downsample_factor * np.arange(nodata_mask.shape[0])) // _CELL_SIZE
        columns = (window.left + downsample_factor * np.arange(nodata_mask.shape[1])) // _CELL_SIZE
        return np.asarray(~(nodata_mask & self._cell_mask[rows].take(columns, 1)))


def _count_pixels_per_cell(strip: Mask) -> Array:
    row_count, column_count = (-(-length // _CELL_SIZE) for length in strip.shape)
    padded_strip = pad_array(strip, (row_count * _CELL_SIZE, column_count * _CELL_SIZE))
    row_sums = padded_strip.view(np.uint8).reshape(row_count, _CELL_SIZE, -1).sum(1, np.uint8)
    return np.asarray(row_sums.reshape(row_count, column_count, _CELL_SIZE).sum(2, np.uint8))
