"""Measurement of a feature's `GeometryStats` from its label masks."""

from collections.abc import Sequence

import numpy as np
import shapely
from scipy import ndimage

from mapsam_edge.labels.sample import Sample
from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.layer import vectorise_array
from mapsam_runtime.vectors.necks import split_at_necks

_MAX_LINE_WIDTH = 64  # In pixels
_MIN_LINE_ASPECT_RATIO = 8  # Length divided by width
_MAX_THICK_FRACTION = 0.015  # Fraction of the line area that may be thicker, at junctions
_OUTLIER_FRACTION = 0.05  # Fraction of the labelled components that may be outliers
_MAX_SAMPLE_COUNT, _MAX_POLYGON_COUNT = 200, 500
_NECK_FRACTIONS = 1 / 6, 1 / 12, 1 / 24  # Candidate neck widths, relative to the feature width


def measure_feature_stats(
    samples: Sequence[Sample], geometry_types: Sequence[GeometryType | None]
) -> tuple[GeometryStats, ...]:
    """`geometry_types` has one entry per feature; None infers the type from the labels."""
    feature_stats = []
    for index, geometry_type in enumerate(geometry_types):
        masks = [sample.select_feature(index).foreground[..., 0] for sample in samples]
        masks = [mask for mask in masks if mask.any()]
        stride = len(masks) // _MAX_SAMPLE_COUNT + 1
        feature_stats.append(measure_geometry_stats(masks[::stride], geometry_type))
    return tuple(feature_stats)


def measure_geometry_stats(
    masks: Sequence[Mask], geometry_type: GeometryType | None = None
) -> GeometryStats:
    width = estimate_width(masks)
    areas = np.sort(np.concatenate([_measure_areas(mask) for mask in masks] or [np.ones(1)]))
    # The area-weighted median is robust to small components from annotation noise.
    weighted_median = areas[np.searchsorted(np.cumsum(areas), areas.sum() / 2)]
    areas = areas[areas >= min(width**2 / 100, weighted_median)]
    median_area = float(np.median(areas))
    is_line_like = width <= _MAX_LINE_WIDTH and weighted_median >= _MIN_LINE_ASPECT_RATIO * width**2
    if geometry_type is None and is_line_like and _has_uniform_width(masks, width):
        geometry_type = GeometryType.LINES
    match geometry_type:
        case GeometryType.LINES:
            min_areas = median_area / 4, width**2 / 4  # For components, and for holes
            return GeometryStats(geometry_type, width, median_area, *min_areas, 0.0, 1.0)
        case GeometryType.POLYGONS | None:
            min_area = min(float(np.quantile(areas, _OUTLIER_FRACTION)) / 2, median_area / 20)
            return _measure_polygon_stats(masks, width, median_area, min_area)


def _measure_polygon_stats(
    masks: Sequence[Mask], width: float, median_area: float, min_area: float
) -> GeometryStats:
    geometry_type, polygons = GeometryType.POLYGONS, np.empty(0, object)
    for mask in masks:
        batch = vectorise_array(mask * np.uint8(255), geometry_type, None, Postprocessing())
        polygons = np.concatenate([polygons, batch.geometries])
    polygons = polygons[:: len(polygons) // _MAX_POLYGON_COUNT + 1]
    hole_areas = [shapely.Polygon(ring).area for polygon in polygons for ring in polygon.interiors]
    min_hole_area = median_area / 10
    if len(hole_areas) > _OUTLIER_FRACTION * len(polygons):
        min_hole_area = min(min_hole_area, float(np.quantile(hole_areas, _OUTLIER_FRACTION)) / 2)
    neck_width = _select_neck_width(polygons, width, min_area)
    has_wide_gaps = compute_merged_fraction(masks, 4) <= _OUTLIER_FRACTION
    tolerance = float(np.clip(width / 50, 1, 3)) if has_wide_gaps else 1.0
    return GeometryStats(
        geometry_type, width, median_area, min_area, min_hole_area, neck_width, tolerance
    )


def estimate_width(masks: Sequence[Mask]) -> float:
    """Return 2 * area / perimeter, which equals the width of a line."""
    area = sum(map(np.count_nonzero, masks))
    edge_maps = (np.diff(mask, axis=axis) for mask in masks for axis in (0, 1))
    edge_count = sum(map(np.count_nonzero, edge_maps))
    width = 2 * area / max(1, edge_count * np.pi / 4)  # pi / 4 corrects for diagonal boundaries.
    return float(np.clip(width, 1, np.sqrt(max(1, area))))


def compute_merged_fraction(masks: Sequence[Mask], gap_pixels: int) -> float:
    """Return the fraction of connected components lost by closing gaps of up to `gap_pixels`."""
    component_count = sum(ndimage.label(mask)[1] for mask in masks)
    dilated_masks = (ndimage.maximum_filter(mask, gap_pixels + 1) for mask in masks)
    dilated_count = sum(ndimage.label(mask)[1] for mask in dilated_masks)
    return float(1 - dilated_count / max(1, component_count))


def _has_uniform_width(masks: Sequence[Mask], width: float) -> bool:
    """Distinguish lines from branching polygons, which have parts much thicker than `width`."""
    kernel_size = 2 * round(0.6 * width) + 1
    eroded_masks = (ndimage.minimum_filter(mask, kernel_size, mode="constant") for mask in masks)
    thick_area = sum(map(np.count_nonzero, eroded_masks))
    return bool(thick_area < _MAX_THICK_FRACTION * sum(map(np.count_nonzero, masks)))


def _measure_areas(mask: Mask) -> Array:
    return np.bincount(ndimage.label(mask, np.ones((3, 3)))[0][mask])[1:]


def _select_neck_width(polygons: Array, width: float, min_area: float) -> float:
    """Return the largest neck width of at least 2 px that splits only outliers, or else 0."""
    max_part_count = (1 + _OUTLIER_FRACTION) * len(polygons)
    for neck_width in (fraction * width for fraction in _NECK_FRACTIONS if fraction * width >= 2):
        if len(split_at_necks(polygons, neck_width, min_area)[0]) <= max_part_count:
            return neck_width
    return 0.0
