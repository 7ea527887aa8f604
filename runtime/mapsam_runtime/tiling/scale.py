"""Select the resampling factors that match a sheet's resolution to the model's training data."""

import math

from msgspec import Struct

from mapsam_runtime.errors import SheetError
from mapsam_runtime.model import Model
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.sheets.source import Sheet

MIN_FACTOR, MAX_FACTOR = 0.125, 4.0
_PLACEHOLDER_PPI = (1, 72, 96)  # Defaults that programs write when the resolution is unknown
_SCALE_TOLERANCE, _RATIO_TOLERANCE = 0.02, 0.05  # Smaller deviations from 1 are ignored.


class Scale(Struct, frozen=True):
    x: float
    y: float
    source: str  # A description of how `x` and `y` were derived; stored in the result record

    @property
    def mean(self) -> float:
        return math.sqrt(self.x * self.y)

    def scale_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        return max(1, round(shape[0] * self.y)), max(1, round(shape[1] * self.x))


IDENTITY_SCALE = Scale(1.0, 1.0, "not resampled")


def get_declared_ppi(sheet: Sheet) -> tuple[float, float] | None:
    """Return the ppi in the sheet's metadata, or None for a missing or placeholder value."""
    return None if sheet.ppi is None or round(sheet.ppi[0]) in _PLACEHOLDER_PPI else sheet.ppi


def select_scale(sheet: Sheet, model: Model, options: SheetOptions) -> Scale:
    scale = _compute_requested_scale(sheet, model, options)
    aspect_ratio = sheet.georeferencing.compute_pixel_aspect_ratio(sheet.shape)
    if abs(aspect_ratio - 1) > _RATIO_TOLERANCE and scale.x == scale.y and options.scale != 1:
        # Preserve the pixel count, as the warp to a geographic CRS approximately did.
        factor, source = math.sqrt(aspect_ratio), f"{scale.source}; unstretched from degrees"
        scale = Scale(scale.x * factor, scale.y / factor, source)
    if not all(MIN_FACTOR <= factor <= MAX_FACTOR for factor in (scale.x, scale.y)):
        raise SheetError(
            f"the scale factor {scale.x:.3g} ({scale.source}) is outside {MIN_FACTOR} to "
            f"{MAX_FACTOR:g}; pass the actual --ppi, or --scale 1 to disable resampling.",
            path=sheet,
        )
    if max(abs(scale.x - 1), abs(scale.y - 1)) < _SCALE_TOLERANCE:
        return Scale(1.0, 1.0, scale.source)
    return scale


def _compute_requested_scale(sheet: Sheet, model: Model, options: SheetOptions) -> Scale:
    if options.scale is not None:
        return Scale(options.scale, options.scale, "set by --scale")
    if options.match_ground:
        resolution = sheet.georeferencing.compute_metres_per_pixel(*sheet.shape)
        if resolution is None or model.metres_per_pixel is None:
            raise SheetError(
                "--match-ground needs the ground resolution in metres per pixel, which the "
                f"{'sheet' if resolution is None else 'model'} does not record; use --scale.",
                path=sheet,
            )
        factor = resolution / model.metres_per_pixel
        source = f"{resolution:.3g} m per pixel; the model has {model.metres_per_pixel:.3g}"
        return Scale(factor, factor, source)
    if model.ppi is None:
        if options.ppi is not None:
            raise SheetError(
                f"--ppi {options.ppi:g} cannot be matched, as the model records no ppi; use "
                "--scale, or export the model with --ppi.",
                path=sheet,
            )
        return Scale(1.0, 1.0, "the model records no ppi")
    ppi = (options.ppi, options.ppi) if options.ppi else get_declared_ppi(sheet)
    if ppi is None:
        return Scale(1.0, 1.0, "the file states no real ppi")
    ppi_origin = "--ppi" if options.ppi else "the file"
    source = f"{ppi[0]:.4g} ppi from {ppi_origin}; the model has {model.ppi:.4g}"
    return Scale(model.ppi / ppi[0], model.ppi / ppi[1], source)
