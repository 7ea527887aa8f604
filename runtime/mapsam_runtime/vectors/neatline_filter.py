"""Remove a sheet's neatline and scale bar, which the model misclassifies as roads."""

import numpy as np
import shapely
from shapely import Polygon

from mapsam_runtime.arrays import Array
from mapsam_runtime.vectors.graphs import find_first_indices
from mapsam_runtime.vectors.line_graph import LineGraph
from mapsam_runtime.vectors.skeleton import Skeleton

_MAX_SLOPE = np.tan(np.radians(3))  # From the skew of a scan
# As fractions of the sheet's size:
_MAX_INSET = 0.25  # Of a neatline from the sheet's edge
_MIN_COVERAGE = 0.4  # Of the predicted segments of a neatline side
_MAX_SCALE_BAR_LENGTH = 0.5
# In line widths:
_MIN_SEGMENT_LENGTH = 6.0  # Of a straight segment
_TOLERANCE = 1.5
_MIN_OVERSHOOT = 8.0  # A candidate side is rejected if a line overshoots by this length.


def remove_neatline(graph: LineGraph, skeleton: Skeleton, line_width: float) -> Array:
    """Remove straight, uncrossed lines parallel to, but disjoint from, two or more sheet edges.

    A straight road is kept, as it reaches an edge, is crossed, or has no perpendicular side.
    User-added points are always kept.
    """
    sheet_size, is_added = np.array(skeleton.shape[::-1], float), skeleton.is_added
    lines = shapely.simplify(graph.lines, line_width / 2, preserve_topology=False)
    points, line_ids = shapely.get_coordinates(lines, return_index=True)
    segments = np.stack([points[:-1], points[1:]], 1)[line_ids[:-1] == line_ids[1:]]
    regions = [_find_interior(segments, sheet_size, line_width, *side) for side in np.ndindex(2, 2)]
    if any(regions[:2]) and any(regions[2:]):  # A horizontal and a vertical side
        interior = shapely.intersection_all([region for region in regions if region])
        is_inside = shapely.contains_xy(interior, *graph.points[:, :2].T)
        lines = graph.remove_points(~is_inside & ~graph.get_point_values(is_added))
        if not len(lines):
            return lines
        graph = LineGraph(lines)
    is_scale_bar = _is_scale_bar(graph, sheet_size, line_width)
    return np.asarray(graph.lines[~is_scale_bar | (graph.compute_line_means(is_added) > 0)])


def _find_interior(
    segments: Array, sheet_size: Array, line_width: float, axis: int, edge_id: int
) -> Polygon | None:
    """Return the region inside the neatline side along `axis`. `edge_id` is 0 for top or left."""
    length, breadth = sheet_size[axis], sheet_size[1 - axis]
    positions, insets = segments[..., axis], segments[..., 1 - axis]
    insets = breadth - insets if edge_id else insets
    run, rise, max_inset = np.diff(positions)[:, 0], np.diff(insets)[:, 0], _MAX_INSET * breadth
    is_candidate = (abs(run) > _MIN_SEGMENT_LENGTH * line_width) & (insets.max(1) < max_inset)
    is_candidate &= abs(rise) < _MAX_SLOPE * abs(run)
    if not is_candidate.any():
        return None
    longest_index = np.where(is_candidate, np.abs(run), 0).argmax()
    slope = rise[longest_index] / run[longest_index]
    insets = insets - slope * positions  # Deskew

    tolerance = _TOLERANCE * line_width + 0.002 * length  # The second term is for scan distortion.
    candidates = np.flatnonzero(is_candidate)
    candidates = candidates[np.argsort(insets[candidates].mean(1))]
    mean_insets = insets[candidates].mean(1)
    # Test one inset per bin, innermost first: testing all is quadratic in the segment count.
    for inset in mean_insets[find_first_indices(-(4 * mean_insets // tolerance))]:
        outer_inset, inner_inset = inset - tolerance, inset + tolerance
        indices = candidates[slice(*np.searchsorted(mean_insets, [outer_inset, inner_inset]))]
        indices = indices[(np.abs(insets[indices] - inset) < tolerance).all(1)]  # Collinear
        if np.abs(run[indices]).sum() < _MIN_COVERAGE * length:
            continue
        start, stop = positions[indices].min(), positions[indices].max()
        if start < _TOLERANCE * line_width or stop > length - _TOLERANCE * line_width:
            continue  # The segments reach the sheet's edge.
        is_between = ((positions > start + tolerance) & (positions < stop - tolerance)).all(1)
        is_crossing = (insets.min(1) < outer_inset) & (insets.max(1) > outer_inset) & is_between
        overshoot_inset = max(inset - _MIN_OVERSHOOT * line_width, insets.min() + tolerance)
        if (is_crossing & (insets.min(1) < overshoot_inset)).any():
            continue
        corner_insets = np.array([inner_inset, inner_inset + slope * length, breadth, breadth])
        corner_insets = breadth - corner_insets if edge_id else corner_insets
        corners = np.column_stack([[0, length, length, 0], corner_insets])
        return Polygon(corners[:, ::-1] if axis else corners)
    return None


def _is_scale_bar(graph: LineGraph, sheet_size: Array, line_width: float) -> Array:
    """Return a mask of short, isolated, horizontal lines above or below all other lines."""
    (left, top, right, bottom), tolerance = shapely.bounds(graph.lines).T, _TOLERANCE * line_width
    is_bar = bottom - top < np.maximum(_MAX_SLOPE * (right - left), 1)
    is_bar &= (left > tolerance) & (right < sheet_size[0] - tolerance)
    is_bar &= graph.lengths < _MAX_SCALE_BAR_LENGTH * sheet_size[0]
    is_bar &= (graph.lengths > _MIN_SEGMENT_LENGTH * line_width) & (graph.degrees == 1).all(1)
    if is_bar.all():
        return np.zeros(len(is_bar), bool)
    is_above = bottom < min(top[~is_bar].min() - tolerance, _MAX_INSET / 2 * sheet_size[1])
    is_below = top > max(bottom[~is_bar].max() + tolerance, (1 - _MAX_INSET / 2) * sheet_size[1])
    return np.asarray(is_bar & (is_above | is_below))
