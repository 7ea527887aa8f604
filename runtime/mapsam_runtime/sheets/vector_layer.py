"""Reads a GIS vector layer, and transforms its geometries to a sheet's pixel coordinates."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyogrio
import pyproj
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError, describe_cause
from mapsam_runtime.files import stat_regular_file
from mapsam_runtime.gdal import configure_gdal, make_gdal_path
from mapsam_runtime.georef.geodesy import reproject_geometries
from mapsam_runtime.georef.georeferencing import get_image_corners
from mapsam_runtime.georef.transforms import apply_affine
from mapsam_runtime.sheets.source import Sheet

_SEGMENTS_PER_DIAGONAL = 32  # Reprojection bends straight edges, so they are densified first.
_CLIP_MARGIN = 0.1  # As a fraction of the sheet. Further out, a control point fit is unreliable.
_NULL_GEOMETRY_PATTERN = rb'"geometry"\s*:\s*null|"coordinates"\s*:[\s\[]*\]'


@dataclass(frozen=True, eq=False)
class VectorLayer:
    """Every array in `fields` has one value per geometry."""

    path: Path
    geometries: Array
    fields: dict[str, Array]
    crs: pyproj.CRS | None  # None if the file does not define one
    is_crs_assumed: bool  # GeoJSON defaults to WGS 84, regardless of the coordinates.

    def to_sheet_pixels(self, sheet: Sheet) -> Array:
        """Return the geometries in pixel coordinates, clipped to `sheet` plus `_CLIP_MARGIN`."""
        georeferencing = sheet.georeferencing
        if not georeferencing.is_georeferenced:
            return self._to_ungeoreferenced_pixels(sheet)
        georeferencing.validate_transform(str(sheet), sheet.shape)
        if self.crs and self.crs.is_geographic and not self._is_in_degree_range():
            return self._to_pixels_ignoring_crs(sheet)
        if georeferencing.crs is None or self.crs is None:
            return _to_pixels(self.geometries, sheet)
        geometries = _reproject_layer(self, georeferencing.crs.to_wkt())
        if georeferencing.crs.is_geographic:  # The sheet's longitudes may exceed ±180 degrees.
            centre_longitude = georeferencing.to_map(get_image_corners(sheet.shape)).mean(0)[0]
            geometries = _wrap_longitudes(geometries, centre_longitude)
        return _to_pixels(geometries, sheet)

    def _is_in_degree_range(self) -> bool:
        return not (np.abs(self._compute_bounds()) > (360, 90, 360, 90)).any()

    def _compute_bounds(self) -> Array:
        if not len(self.geometries):
            return np.zeros(4)
        return np.asarray(np.nan_to_num(shapely.total_bounds(self.geometries)))

    def _to_pixels_ignoring_crs(self, sheet: Sheet) -> Array:
        """Coordinates that cannot be degrees are in the sheet's CRS, or in pixels."""
        geometries = _to_pixels(self.geometries, sheet)
        if not intersects_sheet(geometries, sheet).any() and self.is_crs_assumed:
            geometries = to_stored_grid(self.geometries, sheet)
        if not intersects_sheet(geometries, sheet).any():
            hint = "export the layer from QGIS as a GeoPackage"
            message = f"the coordinates are out of range for the layer's CRS, {self.crs}; {hint}."
            raise SheetError(message, path=self.path)
        return geometries

    def _to_ungeoreferenced_pixels(self, sheet: Sheet) -> Array:
        """On an ungeoreferenced scan, y is negative in QGIS, and positive in image editors."""
        left, bottom, right, top = self._compute_bounds()
        has_negative_y = bottom + top < 0
        is_geographic = self.crs and self.crs.is_geographic and self._is_in_degree_range()
        has_small_extent = max(right - left, top - bottom) < 5
        if len(self.geometries) and is_geographic and (has_small_extent or not has_negative_y):
            reason = f"the coordinates are in degrees, and {sheet.source.name} is not georeferenced"
            hint = "georeference the sheet, or draw in pixel coordinates"
            raise SheetError(f"{reason}; {hint}.", path=self.path)
        return (_to_pixels if has_negative_y else to_stored_grid)(self.geometries, sheet)


def read_vector_layer(path: Path, layer_name: str | None, option_name: str) -> VectorLayer:
    """Error messages name `option_name` as the option that selects a layer."""
    try:
        file_stat = stat_regular_file(path)
    except OSError as error:
        message = f"cannot open the file ({describe_cause(error)}); check the path."
        raise SheetError(message, path=path) from error
    cache_key = file_stat.st_size, file_stat.st_mtime_ns
    return _load_layer(Path(os.path.abspath(path)), layer_name, option_name, cache_key)


def intersects_sheet(geometries: Array, sheet: Sheet) -> Array:
    return np.asarray(shapely.intersects(geometries, shapely.box(0, 0, sheet.width, sheet.height)))


def to_stored_grid(geometries: Array, sheet: Sheet) -> Array:
    """Convert from the pixel coordinates of the oriented image to those of the stored grid."""
    to_stored_points = partial(sheet.orientation.to_stored_points, stored_shape=sheet.shape)
    return np.asarray(shapely.transform(geometries, to_stored_points))


@lru_cache(maxsize=4)
def _load_layer(
    path: Path, layer_name: str | None, option_name: str, cache_key: tuple[int, int]
) -> VectorLayer:
    try:
        with configure_gdal(), make_gdal_path(path, is_vector=True) as gdal_path:
            dataset_name = _add_driver_prefix(gdal_path)
            layer_name = _select_layer(path, dataset_name, layer_name, option_name)
            metadata, _, wkb, columns = pyogrio.raw.read(dataset_name, layer_name, force_2d=True)
        geometries = shapely.from_wkb(wkb, on_invalid="fix")
        if not np.isfinite(shapely.get_coordinates(geometries)).all():
            raise ValueError("a coordinate is not finite")
        is_null = shapely.is_missing(geometries) | shapely.is_empty(geometries)
        is_geojson = dataset_name.startswith("GeoJSON:")
        # GDAL reads a malformed GeoJSON geometry as null, so count the explicit nulls in the text.
        null_count = is_null.sum() if is_geojson else 0
        if null_count and null_count > len(re.findall(_NULL_GEOMETRY_PATTERN, path.read_bytes())):
            raise ValueError("a geometry's type or coordinates are malformed")
    except (RuntimeError, ValueError, shapely.errors.ShapelyError) as error:
        message = f"cannot read the layer ({describe_cause(error)}); re-export the file from QGIS."
        raise SheetError(message, path=path) from error
    crs = pyproj.CRS(metadata["crs"]) if metadata["crs"] else None
    if crs and (crs.is_engineering or crs.name.startswith("Undefined")):
        crs = None
    named_columns = zip(metadata["fields"], columns, strict=True)
    fields = {str(name): column[~is_null] for name, column in named_columns}
    is_crs_assumed = is_geojson and metadata["crs"] == "EPSG:4326"
    return VectorLayer(path, geometries[~is_null], fields, crs, is_crs_assumed)


def _add_driver_prefix(path: Path) -> str:
    """An explicit driver stops GDAL from opening the file as a reference to another dataset."""
    if path.suffix.lower() == ".gpkg":
        return f'GPKG:"{path}"'  # The quotes escape the colon of a drive letter.
    if path.suffix.lower() != ".shp":
        return f"GeoJSON:{path}"
    with path.open("rb") as file:
        if file.read(4) != b"\0\0\x27\x0a":
            raise ValueError("the file is not a shapefile")
    return str(path)


def _select_layer(path: Path, dataset_name: str, layer_name: str | None, option_name: str) -> str:
    layer_names = [str(name) for name, ogr_type in pyogrio.list_layers(dataset_name) if ogr_type]
    if layer_name in layer_names or (layer_name is None and len(layer_names) == 1):
        return layer_name or layer_names[0]
    missing_clause = f"no layer {layer_name!r}, but " if layer_name else ""
    reason = f"the file has {missing_clause}the layers {', '.join(layer_names) or '(none)'}"
    raise SheetError(f"{reason}; select one with {option_name}.", path=path)


@lru_cache(maxsize=4)
def _reproject_layer(layer: VectorLayer, target_wkt: str) -> Array:
    assert layer.crs is not None
    target_crs, geometries = pyproj.CRS(target_wkt), layer.geometries
    if layer.crs.is_geographic:
        geometries = _unwrap_antimeridian(geometries)
    if layer.crs.equals(target_crs, ignore_axis_order=True) or not len(geometries):
        return geometries
    if target_crs.is_engineering:
        reason = f"cannot reproject {layer.crs.name} to the sheet's local CRS, {target_crs.name}"
        raise SheetError(f"{reason}; draw in the sheet's coordinates.", path=layer.path)
    geometries = _densify_edges(geometries)
    geometries = reproject_geometries(geometries, layer.crs.to_wkt(), target_crs.to_wkt())
    is_outside_domain = ~np.isfinite(shapely.bounds(geometries)).all(1)
    geometries[is_outside_domain] = shapely.Polygon()
    return _unwrap_antimeridian(geometries) if target_crs.is_geographic else geometries


def _densify_edges(geometries: Array) -> Array:
    left, bottom, right, top = np.nan_to_num(shapely.bounds(geometries)).T
    max_lengths = np.hypot(right - left, top - bottom) / _SEGMENTS_PER_DIAGONAL
    return np.asarray(shapely.segmentize(geometries, np.where(max_lengths > 0, max_lengths, 1)))


def _unwrap_antimeridian(geometries: Array) -> Array:
    """Make a geometry from 179 to -179 degrees 2 degrees wide, instead of 358."""
    unwrapped_geometries = geometries.copy()
    left, _, right, _ = shapely.bounds(geometries).T
    for index in np.flatnonzero(right - left > 180):
        longitudes = np.abs(shapely.get_coordinates(geometries[index])[:, 0])
        if longitudes.min() > 90 and (longitudes != 180).any():
            unwrapped_geometries[index] = shapely.transform(
                geometries[index], lambda xy: np.column_stack([xy[:, 0] % 360, xy[:, 1]])
            )
    return unwrapped_geometries


def _wrap_longitudes(geometries: Array, centre_longitude: float) -> Array:
    """Shift each geometry by the multiple of 360 degrees that is nearest to `centre_longitude`."""
    left, _, right, _ = np.nan_to_num(shapely.bounds(geometries)).T
    longitude_offsets = 360 * np.round((centre_longitude - (left + right) / 2) / 360)
    points, geometry_indices = shapely.get_coordinates(geometries, return_index=True)
    points[:, 0] += longitude_offsets[geometry_indices]
    return np.asarray(shapely.set_coordinates(geometries.copy(), points))


def _to_pixels(geometries: Array, sheet: Sheet) -> Array:
    georeferencing, corners = sheet.georeferencing, get_image_corners(sheet.shape)
    padded_corners = corners + (corners - corners.mean(0)) * 2 * _CLIP_MARGIN
    clip_polygon = shapely.Polygon(apply_affine(georeferencing.affine, padded_corners))
    keep_mask = shapely.intersects(shapely.envelope(geometries), clip_polygon)
    pixel_geometries = np.full(len(geometries), shapely.Polygon(), object)
    if keep_mask.any():
        geometries = geometries[keep_mask]
        if georeferencing.is_nonlinear:
            geometries = shapely.intersection(shapely.make_valid(geometries), clip_polygon)
            geometries = _densify_edges(geometries)
        pixel_geometries[keep_mask] = shapely.transform(geometries, georeferencing.to_pixels)
    return pixel_geometries
