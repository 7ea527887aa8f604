"""Simplify pixel contours to straight edges, without creating intersections."""

from itertools import pairwise

import numpy as np
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.vectors.contours import Rings
from mapsam_runtime.vectors.graphs import find_first_indices

MIN_TOLERANCE = 1.0  # Pixels; the smallest that removes rasterisation steps
_MAX_EXACT_POINT_COUNT = 8  # Rings up to this size are not simplified, to preserve their area.
_POINT_BATCH_SIZE, _MAX_RETRY_COUNT = 200_000, 6


def simplify_rings(rings: Rings, tolerance: float, shape: tuple[int, int]) -> Array:
    """Return LinearRings. A ring that would intersect is retried with a lower `tolerance`, or 0."""
    tolerances = np.where(rings.point_counts > _MAX_EXACT_POINT_COUNT, tolerance, 0.0)
    linear_rings, is_pending = np.empty(len(tolerances), object), np.ones(len(tolerances), bool)
    for attempt in range(_MAX_RETRY_COUNT + 1):
        pending_rings = rings.select_rings(is_pending)
        linear_rings[is_pending] = _simplify_batches(pending_rings, tolerances[is_pending], shape)
        is_modified = is_pending if attempt else tolerances > 0
        is_pending = _find_intersecting_rings(linear_rings, is_modified) & (tolerances > 0)
        if not is_pending.any():
            break
        if attempt == _MAX_RETRY_COUNT - 1:
            is_pending = tolerances > 0
        is_coarse = (tolerances[is_pending] > MIN_TOLERANCE) & (attempt < _MAX_RETRY_COUNT - 1)
        tolerances[is_pending] = np.where(is_coarse, MIN_TOLERANCE, 0)
    return linear_rings


def _find_intersecting_rings(rings: Array, is_modified: Array) -> Array:
    modified_indices, is_intersecting = np.flatnonzero(is_modified), np.zeros(len(rings), bool)
    if not len(modified_indices):
        return is_intersecting
    is_intersecting[modified_indices] = ~shapely.is_simple(rings[modified_indices])
    query_indices, tree_indices = shapely.STRtree(rings).query(rings[modified_indices])
    pairs = np.column_stack([modified_indices[query_indices], tree_indices])
    pairs = pairs[(pairs[:, 0] < tree_indices) | ~is_modified[tree_indices]]
    # Prepare the larger ring of each pair, so that GEOS indexes it only once.
    is_reversed = np.diff(shapely.get_num_coordinates(rings)[pairs]) > 0
    larger_rings, smaller_rings = rings[np.where(is_reversed, pairs[:, ::-1], pairs).T]
    shapely.prepare(larger_rings)
    is_intersecting[pairs[shapely.intersects(larger_rings, smaller_rings)]] = True
    shapely.destroy_prepared(larger_rings)
    return is_intersecting


def _simplify_batches(rings: Rings, tolerances: Array, shape: tuple[int, int]) -> Array:
    point_counts, stops, batches = rings.point_counts, np.cumsum(rings.point_counts), []
    for start, stop in pairwise([*find_first_indices(stops // _POINT_BATCH_SIZE), len(stops)]):
        points = rings.points[stops[start] - point_counts[start] : stops[stop - 1]].astype(float)
        batch = slice(start, stop)
        corners, ring_ids = _simplify_points(points, point_counts[batch], tolerances[batch])
        batches.append(shapely.linearrings(corners.clip(0, shape[::-1]), indices=ring_ids))
    return np.concatenate(batches)


def _simplify_points(points: Array, point_counts: Array, tolerances: Array) -> tuple[Array, Array]:
    """Return the remaining corners and their ring ids."""
    ring_ids = np.repeat(np.arange(len(point_counts)), point_counts + 1)
    points = _close_at_top_left(points, point_counts, ring_ids)
    is_last = np.append(np.diff(ring_ids) > 0, True)
    is_simplified = tolerances[ring_ids] > 0
    is_corner = ~is_simplified
    if is_simplified.any():
        indexed_points = np.column_stack([points, np.arange(len(points))])[is_simplified]
        line_ids = np.cumsum(is_last[is_simplified]) - is_last[is_simplified]
        lines = shapely.linestrings(indexed_points, indices=line_ids)
        lines = shapely.simplify(lines, tolerances[tolerances > 0], preserve_topology=False)
        is_corner[shapely.get_coordinates(lines, include_z=True)[:, 2].astype(int)] = True
    is_corner &= ~is_last
    is_collapsed = np.bincount(ring_ids, is_corner) < 3
    corner_indices = np.flatnonzero(is_corner | (is_collapsed[ring_ids] & ~is_last))
    ring_ids = ring_ids[corner_indices]
    corner_tolerances = np.where(is_collapsed, 0, tolerances)[ring_ids]
    return _refine_corners(points, is_last, corner_indices, ring_ids, corner_tolerances), ring_ids


def _close_at_top_left(points: Array, point_counts: Array, ring_ids: Array) -> Array:
    """Rotate each ring to start at its top-left point, and repeat that point at its end."""
    starts = np.cumsum(point_counts) - point_counts
    sort_keys = points[:, 0] + points[:, 1] * 1.00001
    is_minimum = sort_keys == np.repeat(np.minimum.reduceat(sort_keys, starts), point_counts)
    shifts = np.maximum.reduceat(np.where(is_minimum, np.arange(len(points)), 0), starts) - starts
    ring_offsets = np.arange(len(ring_ids)) - (starts + np.arange(len(starts)) - shifts)[ring_ids]
    return np.asarray(points[starts[ring_ids] + ring_offsets % point_counts[ring_ids]])


def _refine_corners(
    points: Array, is_last: Array, corner_indices: Array, ring_ids: Array, tolerances: Array
) -> Array:
    """Fit a line to each edge; move each corner to the intersection, within `tolerances`."""
    deltas = np.diff(points, axis=0, append=points[-1:]) * ~is_last[:, None]
    lengths, corners = np.hypot(*deltas.T), points[corner_indices]
    origins = np.repeat(corners, np.diff(corner_indices, append=len(points)), 0)
    edge_lengths = np.add.reduceat(lengths, corner_indices)
    # For complex coordinates, the variance's argument is twice the principal axis's angle.
    midpoints = (points + deltas / 2 - origins) @ [1, 1j]
    deltas, corners = deltas @ [1, 1j], corners @ [1, 1j]
    centroids, second_moments = (
        np.add.reduceat(values * lengths, corner_indices) / edge_lengths
        for values in (midpoints, midpoints**2 + deltas**2 / 12)
    )
    directions = np.exp(0.5j * np.angle(second_moments - centroids**2))
    centroids = centroids + corners

    previous_ids, ring_starts = np.arange(len(corners)) - 1, find_first_indices(ring_ids)
    previous_ids[ring_starts] = np.append(ring_starts[1:], len(corners)) - 1
    # Damped least squares for the shift onto both lines, stable even for parallel lines.
    normals = 1j * np.stack([directions, directions[previous_ids]])
    residuals = ((np.stack([centroids, centroids[previous_ids]]) - corners) * normals.conj()).real
    cosines, diagonal = (normals[0] * normals[1].conj()).real, 1.01
    coefficients = (diagonal * residuals - cosines * residuals[::-1]) / (diagonal**2 - cosines**2)
    shifts = (coefficients * normals).sum(0)
    corners = corners + shifts * np.minimum(1, 0.7 * tolerances / np.abs(shifts).clip(min=1e-9))
    return np.column_stack([corners.real, corners.imag]).round(2)
