"""Detects whether a small image in a file is a downsampled copy of a large one."""

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import Array
from mapsam_runtime.sheets.source import Sheet, Window

_STRIP_COUNT, _STRIP_FRACTION = 4, 1 / 32  # Only an eighth of the large image is decoded.
_CELLS_PER_STRIP = 32
_MIN_CORRELATION = 0.8
_MIN_STD = 3.0  # In grey levels. Below this value, the correlation is dominated by noise.


def is_downsampled_copy(small_sheet: Sheet, large_sheet: Sheet) -> bool:
    small_cells = _sample_cells(small_sheet, small_sheet.height)
    large_cells = _sample_cells(large_sheet, small_sheet.height)
    if min(small_cells.std(), large_cells.std()) < _MIN_STD:
        return bool(np.abs(small_cells - large_cells).mean() < 2 * _MIN_STD)
    return bool(np.corrcoef(small_cells, large_cells)[0, 1] > _MIN_CORRELATION)


def _sample_cells(sheet: Sheet, grid_height: int) -> Array:
    """Return mean grey levels along strips that are aligned to a grid of `grid_height` rows."""
    row_count = max(1, round(grid_height * _STRIP_FRACTION))
    grid_tops = np.linspace(0, grid_height - row_count, _STRIP_COUNT + 2)[1:-1].round()
    height = max(1, int(row_count / grid_height * sheet.height))
    top_rows = (grid_tops / grid_height * sheet.height).astype(int).tolist()
    windows = [Window(top, 0, height, sheet.width) for top in top_rows]
    strips = [Image.fromarray(strip.pixels).convert("L") for strip in sheet.read_windows(windows)]
    cells = [strip.resize((_CELLS_PER_STRIP, 1), Image.Resampling.BOX) for strip in strips]
    return np.array(cells, float).ravel()
