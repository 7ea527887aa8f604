"""Geodesic lengths and areas, and reprojection."""

import math
from functools import lru_cache

import numpy as np
import pyproj
import shapely
from rasterio.crs import CRS

from mapsam_runtime.arrays import Array


def get_planar_size(geometries: Array) -> Array:
    """Return each polygon's area or each line's length, in coordinate units."""
    is_polygon = shapely.get_dimensions(geometries) == 2
    return np.asarray(np.where(is_polygon, shapely.area(geometries), shapely.length(geometries)))


def get_geodesic_size(geometries: Array, crs: CRS) -> Array:
    """Return areas in m² or lengths in m on the ellipsoid, free of the distortion of `crs`."""
    source_crs, transformer = _create_geographic_transformer(crs.to_wkt())
    ellipsoid = source_crs.get_geod()
    if ellipsoid is None or transformer is None:  # A local CRS
        metres_per_unit = source_crs.axis_info[0].unit_conversion_factor
        return get_planar_size(shapely.transform(geometries, lambda xy: xy * metres_per_unit))

    is_polygon = shapely.get_dimensions(geometries) == 2
    sizes = np.zeros(len(geometries))
    points, line_ids = shapely.get_coordinates(geometries[~is_polygon], return_index=True)
    x, y = transformer.transform(*points.T)
    lengths = ellipsoid.inv(x[:-1], y[:-1], x[1:], y[1:])[2] * (line_ids[:-1] == line_ids[1:])
    sizes[~is_polygon] = np.bincount(line_ids[1:], lengths, np.count_nonzero(~is_polygon))

    def to_equal_area(xy: Array) -> Array:
        """Apply the Lambert cylindrical equal-area projection; `e` is the eccentricity."""
        x, y = np.radians(transformer.transform(*xy.T))
        sine, e = np.sin(y), math.sqrt(max(ellipsoid.es, 1e-12))
        northing = (1 - e**2) * (sine / (1 - (e * sine) ** 2) + np.arctanh(e * sine) / e) / 2
        return np.asarray(ellipsoid.a * np.column_stack([np.unwrap(x), northing]))

    if is_polygon.any():
        polygons = shapely.transform(geometries[is_polygon], to_equal_area)
        sizes[is_polygon] = shapely.area(polygons)
    return sizes


def reproject_geometries(geometries: Array, source_crs: str, target_crs: str) -> Array:
    transform = _create_transformer(source_crs, target_crs).transform
    return np.asarray(shapely.transform(geometries, lambda xy: np.column_stack(transform(*xy.T))))


@lru_cache(maxsize=16)
def _create_geographic_transformer(wkt: str) -> tuple[pyproj.CRS, pyproj.Transformer | None]:
    crs = pyproj.CRS(wkt)
    if crs.get_geod() is None:
        return crs, None
    # Some historical CRSs use grads, and `pyproj.Geod` requires degrees.
    geographic_crs = pyproj.crs.GeographicCRS(datum=crs.datum)
    return crs, pyproj.Transformer.from_crs(crs, geographic_crs, always_xy=True)


@lru_cache(maxsize=16)
def _create_transformer(source_crs: str, target_crs: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source_crs, target_crs, always_xy=True)
