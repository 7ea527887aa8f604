"""The topology of a set of lines: nodes, connected components, splitting and merging."""

from functools import cached_property

import numpy as np
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.vectors.graphs import compact_ids, label_components


def get_endpoints(lines: Array) -> Array:
    """Return (lines, 2, 2): the first and last point of each line."""
    return np.asarray(shapely.get_coordinates(lines)[_get_endpoint_indices(lines)])


def _get_endpoint_indices(lines: Array) -> Array:
    point_counts = shapely.get_num_points(lines)
    stops = np.cumsum(point_counts)
    return np.column_stack([stops - point_counts, stops - 1])


def assign_node_ids(points: Array) -> Array:
    """Return an id for each of `points` (..., 2); equal points get equal ids."""
    return compact_ids(points[..., 0] + 1j * points[..., 1]).reshape(points.shape[:-1])


def label_line_components(node_ids: Array) -> Array:
    """Return the connected component id of each line, from its `node_ids` (lines, 2)."""
    return label_components(node_ids, int(node_ids.max(initial=0)) + 1)[node_ids[:, 0]]


class LineGraph:
    """Lines connected at shared endpoints. An end id is 0 for a line's first point, else 1."""

    def __init__(self, lines: Array) -> None:
        self.lines, self.lengths = lines, shapely.length(lines)
        has_z = bool(shapely.has_z(lines[:1]).any())
        coordinates = shapely.get_coordinates(lines, include_z=has_z, return_index=True)
        self.points, self.line_ids = coordinates
        self.point_counts = shapely.get_num_points(lines)
        self.endpoint_indices = _get_endpoint_indices(lines)  # (lines, 2), into `points`
        self.endpoints = self.points[self.endpoint_indices, :2]  # (lines, 2, 2)
        self.node_ids = assign_node_ids(self.endpoints)
        self.degrees = np.bincount(self.node_ids.ravel())[self.node_ids]

    @cached_property
    def component_ids(self) -> Array:
        return label_line_components(self.node_ids)

    def get_point_values(self, values: Array) -> Array:
        """Index `values` with the z coordinate of each point."""
        return np.asarray(values[self.points[:, 2].astype(int)])

    def compute_line_means(self, values: Array) -> Array:
        """Return the mean of `get_point_values(values)` over each line."""
        means: Array = np.bincount(self.line_ids, self.get_point_values(values)) / self.point_counts
        return means

    def compute_headings(self, line_ids: Array, end_ids: Array, distance: float | Array) -> Array:
        """Return the outward unit direction at each endpoint, over the last `distance`."""
        arc_lengths = np.minimum(distance, self.lengths[line_ids])
        arc_lengths = np.where(end_ids == 0, arc_lengths, self.lengths[line_ids] - arc_lengths)
        inner_points = shapely.line_interpolate_point(self.lines[line_ids], arc_lengths)
        deltas = self.endpoints[line_ids, end_ids] - shapely.get_coordinates(inner_points)
        return np.asarray(deltas / np.hypot(*deltas.T).clip(min=1e-12)[:, None])

    def remove_points(self, remove_mask: Array) -> Array:
        """Return the runs of two or more consecutive points that are not in `remove_mask`."""
        if not remove_mask.any():
            return self.lines
        indices = np.flatnonzero(~remove_mask)
        starts_line = np.diff(self.line_ids[indices], prepend=-1) > 0
        run_ids = np.cumsum(starts_line | (np.diff(indices, prepend=-2) > 1))
        keep_mask = np.bincount(run_ids)[run_ids] > 1
        if not keep_mask.any():
            return self.lines[:0]
        points, run_ids = self.points[indices[keep_mask]], compact_ids(run_ids[keep_mask])
        return np.asarray(shapely.linestrings(points, indices=run_ids))

    def split_lines(self, point_indices: Array) -> Array:
        """Return the lines, split at `points[point_indices]`."""
        split_indices = np.setdiff1d(point_indices, self.endpoint_indices)
        order = np.sort(np.concatenate([np.arange(len(self.points)), split_indices]))
        is_start = np.ones(len(order), bool)
        is_start[1:] = (np.diff(order) == 0) | (np.diff(self.line_ids[order]) > 0)
        return np.asarray(shapely.linestrings(self.points[order], indices=np.cumsum(is_start) - 1))


def merge_lines(lines: Array) -> Array:
    """Merge `lines` at every node of degree 2."""
    if not len(lines):
        return lines
    return np.asarray(shapely.get_parts(shapely.line_merge(shapely.multilinestrings(lines))))
