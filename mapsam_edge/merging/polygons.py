"""Dissolve polygons across the borders between sheets."""

import numpy as np
import shapely
from shapely import STRtree

from mapsam_edge.merging.table import GeometryTable
from mapsam_runtime.arrays import Array
from mapsam_runtime.vectors.graphs import label_components

BORDER_DISTANCE = 3.0  # Pixels; the maximum gap between the edges of two sheets
_CONTACT_DISTANCE = 1.0  # Pixels between a polygon and the border of its sheet
_MIN_OVERLAP = 0.3  # To dissolve two polygons, as a fraction of the shorter contact


def dissolve_polygons(table: GeometryTable, clip_regions: STRtree) -> tuple[GeometryTable, Array]:
    """Return the dissolved polygons, and the set of sheet ids of each."""
    if not len(table):
        return table, np.empty(0, object)
    polygons, sheet_ids, pixel_sizes = table.geometries, table.sheet_ids, table.tolerances
    borders = shapely.boundary(clip_regions.geometries)[sheet_ids]
    # A contact is the part of its sheet's border that a polygon touches.
    contact_distances = _CONTACT_DISTANCE * pixel_sizes
    buffers = shapely.buffer(polygons, contact_distances, quad_segs=1)
    contacts = shapely.intersection(borders, buffers)
    pairs = STRtree(contacts).query(contacts, "dwithin", BORDER_DISTANCE * pixel_sizes)
    first_ids, second_ids = pairs = pairs[:, sheet_ids[pairs[0]] < sheet_ids[pairs[1]]]

    def measure_overlap(indices: Array, lines: Array) -> Array:
        """Return the length of `contacts[indices]` that is within BORDER_DISTANCE of `lines`."""
        radii = BORDER_DISTANCE * pixel_sizes[first_ids]
        line_buffers = shapely.buffer(lines, radii, quad_segs=1, cap_style="flat")
        return np.asarray(shapely.length(shapely.intersection(contacts[indices], line_buffers)))

    contact_lengths = np.minimum(*map(measure_overlap, pairs, borders[pairs[::-1]]))
    min_overlap = np.maximum(_MIN_OVERLAP * contact_lengths, 2 * contact_distances[first_ids])
    is_match = measure_overlap(first_ids, contacts[second_ids]) > min_overlap
    group_ids = label_components(pairs.T[is_match], len(table))

    groups = np.split(np.argsort(group_ids, kind="stable"), np.cumsum(np.bincount(group_ids))[:-1])
    unions = [_compute_union(polygons[group], pixel_sizes[group].max()) for group in groups]
    table, sheet_sets = table.merge_rows(group_ids, np.array(unions), shapely.area(polygons))
    parts, row_indices = shapely.get_parts(table.geometries, return_index=True)
    return table[row_indices].replace_geometries(parts), sheet_sets[row_indices]


def _compute_union(parts: Array, pixel_size: float) -> shapely.Geometry:
    """Return the union of `parts`, with a morphological closing that fills border slivers."""
    if len(parts) == 1:
        return parts[0]
    for radius in (0.01 * pixel_size, (BORDER_DISTANCE / 2 + _CONTACT_DISTANCE) * pixel_size):
        dilation = shapely.union_all(shapely.buffer(parts, radius, join_style="mitre"))
        union = shapely.buffer(dilation, -radius, join_style="mitre")
        if shapely.get_num_geometries(union) == 1:
            break
    return shapely.simplify(union, 0.1 * pixel_size)
