"""Plausibility checks for labels that are readable but probably incorrect."""

from pathlib import Path

import numpy as np

from mapsam_edge.labels.base import Label, LabelMasks
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.sheets.source import Sheet

_MAX_FOREGROUND_FRACTION = 0.8  # Urban building blocks cover about 0.6 of a sheet.
# Labels are partial if their bounding box, relative to the image, is below both fractions.
_MIN_SIDE_FRACTION, _MIN_AREA_FRACTION = 0.6, 0.25
# An image up to this size is a tile, which is assumed to be fully labelled.
_MAX_GIS_TILE_PIXELS, _MAX_TOOL_TILE_PIXELS = 256**2, 2000**2


def raise_if_inverted(path: Path, foreground_fraction: float) -> None:
    if foreground_fraction > _MAX_FOREGROUND_FRACTION:
        raise InputError(
            f"{path}: these masks are {foreground_fraction:.0%} foreground, so they may be "
            "inverted; set --feature-colour to black or white."
        )


def raise_if_partially_labelled(label: Label, masks: LabelMasks, sheet: Sheet) -> None:
    """Without `--area`, the unlabelled part of `sheet` would be trained on as background."""
    sheet_name, hint = sheet.source.name, "set the labelled area with --area, or pass --whole-sheet"
    if masks.geometry_bounds is None:
        if label.is_from_gis and not masks.is_explicitly_empty:
            detail = f"no geometry intersects {sheet_name}; check its georeferencing, {hint}."
            raise SheetError(detail, path=label.path)
        return
    sheet_size = np.array([sheet.width, sheet.height])
    top_left, bottom_right = masks.geometry_bounds.reshape(2, 2).clip(0, sheet_size)
    side_fractions = (bottom_right - top_left) / sheet_size
    area_fraction = side_fractions.prod()
    max_tile_pixels = _MAX_GIS_TILE_PIXELS if label.is_from_gis else _MAX_TOOL_TILE_PIXELS
    is_small_box = side_fractions.max() < _MIN_SIDE_FRACTION and area_fraction < _MIN_AREA_FRACTION
    if is_small_box and sheet_size.prod() > max_tile_pixels:
        detail = f"the geometries span only {area_fraction:.0%} of {sheet_name}; {hint}."
        raise SheetError(detail, path=label.path)
