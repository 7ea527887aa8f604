"""The area of interest: the part of a sheet on which inference runs."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.features import rasterize

from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.errors import SheetError, describe_cause
from mapsam_runtime.georef.iiif_annotations import parse_maps
from mapsam_runtime.georef.sidecar_formats import read_text
from mapsam_runtime.options import VECTOR_FILE_SUFFIXES
from mapsam_runtime.sheets.mask_classes import read_binary_mask
from mapsam_runtime.sheets.source import Sheet, Strip, Window

_MIN_NEATLINE_OVERLAP = 0.75  # The fraction of a neatline's area that must overlap the sheet


@dataclass(frozen=True)
class AreaOfInterest:
    """A polygon layer or a mask. With `is_sheet_index`, the layer has one neatline per sheet."""

    path: Path
    layer_name: str | None = None
    is_sheet_index: bool = False

    def read_mask_strips(self, sheet: Sheet) -> Iterator[Mask]:
        if self.path.suffix.lower() not in VECTOR_FILE_SUFFIXES:
            return read_binary_mask(self.path).read_mask_strips(sheet)
        return rasterise_strips(self._read_outlines(sheet) or self._read_polygons(sheet), sheet)

    def _read_outlines(self, sheet: Sheet) -> list[Array]:
        """Return the map outlines if `path` is a Georeference Annotation, else an empty list."""
        import shapely

        try:
            text = read_text(self.path) if self.path.suffix.lower() == ".json" else ""
            maps = parse_maps(json.loads(text)) if '"georeferencing"' in text else []
        except ValueError as error:
            message = f"the annotation cannot be parsed ({describe_cause(error)}); fix the file."
            raise SheetError(message, path=self.path) from error
        outlines = [annotation.fit_to_image(sheet.shape, str(self.path))[1] for annotation in maps]
        return [shapely.Polygon(outline) for outline in outlines if outline is not None]

    def _read_polygons(self, sheet: Sheet) -> list[Array]:
        import shapely

        from mapsam_runtime.sheets.vector_layer import intersects_sheet, read_vector_layer

        layer = read_vector_layer(self.path, self.layer_name, "--area-layer")
        geometries, sheet_name = layer.to_sheet_pixels(sheet), sheet.source.name
        keep_mask = (shapely.get_dimensions(geometries) == 2) & intersects_sheet(geometries, sheet)
        if not keep_mask.any():
            message = f"no polygon intersects {sheet_name}; draw a polygon on the sheet."
            raise SheetError(message, path=self.path)
        if not self.is_sheet_index:
            return list(geometries[keep_mask])
        for column in (column for column in layer.fields.values() if column.dtype == object):
            is_match = np.isin(column.astype(str), [sheet_name, Path(sheet_name).stem]) & keep_mask
            if is_match.any():
                return list(geometries[is_match])
        neatlines = shapely.make_valid(geometries[keep_mask])
        overlaps = shapely.area(shapely.clip_by_rect(neatlines, 0, 0, sheet.width, sheet.height))
        overlaps[overlaps < _MIN_NEATLINE_OVERLAP * shapely.area(neatlines)] = 0
        if not overlaps.any():
            hint = "store the sheet's file name in a field of its polygon"
            raise SheetError(f"no single polygon matches {sheet_name}; {hint}.", path=self.path)
        return [neatlines[overlaps.argmax()]]


def clip_strips(
    strips: Iterable[Strip], sheet: Sheet, area_of_interest: AreaOfInterest | None
) -> Iterable[Strip]:
    """Mark pixels as invalid outside `sheet.outline`, and outside `area_of_interest`."""
    if sheet.outline is not None:
        import shapely

        masks = rasterise_strips([shapely.Polygon(sheet.outline)], sheet)
        strips = _apply_masks(strips, masks, "the map outline", sheet)
    if area_of_interest is not None:
        masks = area_of_interest.read_mask_strips(sheet)
        strips = _apply_masks(strips, masks, f"--area {area_of_interest.path}", sheet)
    return strips


def _apply_masks(
    strips: Iterable[Strip], masks: Iterator[Mask], mask_name: str, sheet: Sheet
) -> Iterator[Strip]:
    has_valid_pixels = False
    for strip, mask in zip(strips, masks, strict=True):
        valid_mask = mask if strip.valid_mask is None else mask & strip.valid_mask
        has_valid_pixels = has_valid_pixels or bool(valid_mask.any())
        yield Strip(strip.pixels, valid_mask)
    if not has_valid_pixels:
        raise SheetError(f"{mask_name} excludes every pixel; check its extent.", path=sheet)


def rasterise_strips(polygons: list[Array] | Array, sheet: Sheet) -> Iterator[Mask]:
    """Yield the mask of `polygons` for each strip of `sheet`."""
    import shapely

    spatial_index = shapely.STRtree(polygons)
    for window in sheet.get_strip_windows():
        bounds = shapely.box(0, window.top, window.width, window.top + window.height)
        yield rasterise_window(spatial_index.geometries[spatial_index.query(bounds)], window)


def rasterise_window(polygons: Array, window: Window) -> Mask:
    mask = np.zeros((window.height, window.width), np.uint8)
    if len(polygons):
        rasterize(polygons, out=mask, transform=Affine.translation(window.left, window.top))
    return mask.view(bool)
