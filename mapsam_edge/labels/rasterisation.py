"""Rasterisation of vector labels. A gap along shared boundaries separates adjacent polygons."""

import shapely

from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.sheets.area_of_interest import rasterise_window
from mapsam_runtime.sheets.source import Window

_GAP_PIXELS = 3.0
_SNAP_PIXELS = 1.0  # Manually digitised boundaries within this distance are shared.
_MIN_POLYGON_WIDTH = 4 * _GAP_PIXELS  # A narrower polygon would lose too much area to the gap.
_MIN_LINE_ASPECT_RATIO = 8  # A polygon with this length-to-width ratio represents part of a line.


def rasterise_geometries(geometries: Array, window: Window, line_width: float | None) -> Mask:
    """Return the pixels of `window` that `geometries` cover, with lines `line_width` px wide."""
    parts = explode_geometries(geometries)
    is_polygon = shapely.get_dimensions(parts) == 2
    parts[~is_polygon] = shapely.buffer(parts[~is_polygon], (line_width or 0) / 2)
    mask = rasterise_window(parts, window)
    mask[rasterise_window(_compute_boundary_gaps(parts[is_polygon]), window)] = False
    return mask


def explode_geometries(geometries: Array) -> Array:
    parts = shapely.get_parts(shapely.get_parts(geometries))  # Collections can nest multiparts.
    nonempty_parts: Array = parts[~shapely.is_empty(parts)]
    return nonempty_parts


def _compute_boundary_gaps(polygons: Array) -> Array:
    """Overlapping polygons and touching line-like polygons are one object, without a gap."""
    polygons = shapely.make_valid(polygons, method="structure")
    areas = shapely.area(polygons)
    widths = 2 * areas / shapely.length(polygons).clip(min=1e-9)
    is_compact = (widths >= _MIN_POLYGON_WIDTH / 2) & (areas < _MIN_LINE_ASPECT_RATIO * widths**2)
    if not len(polygons) or areas[is_compact].sum() < areas.sum() / 2:
        return polygons[:0]
    index_pairs = shapely.STRtree(polygons).query(polygons, "dwithin", _SNAP_PIXELS)
    polygon_pairs = polygons[index_pairs[:, index_pairs[0] < index_pairs[1]]]  # (2, pair count)
    overlaps = shapely.buffer(shapely.intersection(*polygon_pairs), -1.5 * _SNAP_PIXELS)
    polygons, neighbours = polygon_pairs[:, shapely.is_empty(overlaps)]
    buffers = shapely.buffer(neighbours, _SNAP_PIXELS, quad_segs=1)
    shared_boundaries = shapely.intersection(shapely.boundary(polygons), buffers)
    return explode_geometries(shapely.buffer(shared_boundaries, _GAP_PIXELS / 2))
