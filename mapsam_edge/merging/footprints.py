"""Partition overlapping sheet footprints, so that no geometry is counted twice."""

import numpy as np
import shapely

from mapsam_runtime.arrays import Array

_MIN_DUPLICATE_OVERLAP = 0.8  # As a fraction of the larger footprint


def find_duplicate_footprints(footprints: Array, priority_order: Array) -> dict[int, int]:
    """Map each duplicate's index to the index of its original, the first in `priority_order`."""
    pairs = shapely.STRtree(footprints).query(footprints, "intersects")
    ranks = np.argsort(priority_order)
    pairs = pairs[:, ranks[pairs[0]] < ranks[pairs[1]]]
    overlaps = shapely.area(shapely.intersection(*footprints[pairs]))
    pairs = pairs[:, overlaps >= _MIN_DUPLICATE_OVERLAP * shapely.area(footprints)[pairs].max(0)]
    duplicates: dict[int, int] = {}
    for original, duplicate in sorted(pairs.T.tolist(), key=lambda pair: ranks[pair[0]]):
        if original not in duplicates:
            duplicates.setdefault(duplicate, original)
    return duplicates


def compute_clip_regions(footprints: Array) -> Array:
    """Assign each point to the footprint with the nearest centroid, among those that cover it."""
    centroids, regions = shapely.get_coordinates(shapely.centroid(footprints)), footprints.copy()
    pairs = shapely.STRtree(footprints).query(footprints, "intersects")
    for sheet_id, neighbour_id in pairs.T.tolist():
        footprint, neighbour = footprints[sheet_id], footprints[neighbour_id]
        if sheet_id == neighbour_id or not footprint.intersection(neighbour).area:
            continue
        offset = complex(*(centroids[neighbour_id] - centroids[sheet_id]))
        direction = offset or np.sign(neighbour_id - sheet_id)
        extent = footprint.length + neighbour.length
        corners = direction / abs(direction) * extent * np.array([-1j, 1 - 1j, 1 + 1j, 1j])
        midpoint = (centroids[sheet_id] + centroids[neighbour_id]) / 2
        half_plane = shapely.Polygon(midpoint + np.column_stack([corners.real, corners.imag]))
        regions[sheet_id] = regions[sheet_id].difference(neighbour.intersection(half_plane))
    return regions
