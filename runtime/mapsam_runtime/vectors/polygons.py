"""Convert a mask's connected components to polygons, filtered by the labels' statistics."""

from collections.abc import Iterator

import numpy as np
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.georef.transforms import Shape
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.contours import Rings, extract_components
from mapsam_runtime.vectors.graphs import compact_ids
from mapsam_runtime.vectors.necks import split_at_necks
from mapsam_runtime.vectors.simplification import MIN_TOLERANCE, simplify_rings
from mapsam_runtime.vectors.strips import StripReader
from mapsam_runtime.vectors.types import DEFAULT_MIN_CONFIDENCE, GeometryBatch

_EDGE_AREA_FACTOR = 0.25  # Scales the minimum area of a polygon that the sheet's edge clips.
# Edge fitting adds to the simplification error; with 0.9, the total stays within one pixel.
_DEFAULT_STATS = GeometryStats(GeometryType.POLYGONS, 0, 0, 0, 0, 0, 0.9 * MIN_TOLERANCE)


def vectorise_polygons(
    reader: StripReader, stats: GeometryStats | None, options: Postprocessing
) -> Iterator[GeometryBatch]:
    """Yield polygon batches. `stats` is in sheet pixels; None disables the default filters."""
    stats = stats or _DEFAULT_STATS
    min_area = stats.min_area if options.min_size is None else options.min_size
    min_hole_area = stats.min_hole_area if options.min_size is None else options.min_size
    neck_width = stats.min_neck_width if options.max_neck is None else options.max_neck
    tolerance = stats.simplify_tolerance if options.simplify is None else options.simplify
    for components in extract_components(reader):
        rings, areas = components.rings, components.pixel_counts
        confidence = components.probability_sums / areas / 255
        area_factors = np.where(_is_at_edge(rings, reader.shape), _EDGE_AREA_FACTOR, 1)
        keep_mask = areas >= min_area * area_factors
        if options.min_confidence is not None:
            keep_mask &= confidence >= options.min_confidence
        else:
            keep_mask &= (confidence >= DEFAULT_MIN_CONFIDENCE) | (areas >= stats.median_area)
        keep_mask |= components.is_added

        ring_areas = rings.compute_signed_areas()
        is_small_hole = (ring_areas < 0) & (-ring_areas < min_hole_area) & ~rings.is_erased
        ring_mask = keep_mask[rings.component_ids] & ~is_small_hole
        if not ring_mask.any():
            continue
        rings, is_hole = rings.select_rings(ring_mask), ring_areas[ring_mask] < 0
        polygons = _build_polygons(rings, is_hole, tolerance, reader.shape)
        confidence, is_added = confidence[keep_mask], components.is_added[keep_mask]
        if neck_width:
            parts, indices = split_at_necks(polygons[~is_added], neck_width, min_area)
            polygons = np.concatenate([parts, polygons[is_added]])
            confidence = np.concatenate([confidence[~is_added][indices], confidence[is_added]])
        yield GeometryBatch(polygons, confidence)


def _is_at_edge(rings: Rings, shape: Shape) -> Array:
    """Return for each connected component whether its rings touch the sheet's edge."""
    is_edge_point = ((rings.points == 0) | (rings.points == shape[::-1])).any(1)
    starts = np.cumsum(rings.point_counts) - rings.point_counts
    return np.bincount(rings.component_ids, np.logical_or.reduceat(is_edge_point, starts)) > 0


def _build_polygons(rings: Rings, is_hole: Array, tolerance: float, shape: Shape) -> Array:
    polygon_ids = compact_ids(rings.component_ids)
    order = np.lexsort((is_hole, polygon_ids))
    linear_rings, polygon_ids = simplify_rings(rings, tolerance, shape)[order], polygon_ids[order]
    polygons: Array = shapely.polygons(linear_rings, indices=polygon_ids)
    # Simplification can leave a small hole outside its shell, or in another hole; remove that hole.
    indices_with_holes = np.flatnonzero(shapely.get_num_interior_rings(polygons))
    for index in indices_with_holes[~shapely.is_valid(polygons[indices_with_holes])]:
        polygon_rings = linear_rings[polygon_ids == index]
        parts = shapely.polygons(polygon_rings)
        outer_ids, inner_ids = shapely.STRtree(parts).query(parts, "contains_properly")
        is_valid_hole = np.bincount(inner_ids, np.where(outer_ids, 2, 1), len(parts))[1:] == 1
        polygons[index] = shapely.Polygon(polygon_rings[0], list(polygon_rings[1:][is_valid_hole]))
    return polygons
