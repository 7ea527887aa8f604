"""Postprocess centre lines into a noded network: prune spurs, close gaps and merge junctions."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import shapely

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.gaps import DEFAULT_MAX_GAP, close_gaps, compute_evidence
from mapsam_runtime.vectors.graphs import find_first_indices, label_components
from mapsam_runtime.vectors.line_graph import LineGraph, merge_lines
from mapsam_runtime.vectors.neatline_filter import remove_neatline
from mapsam_runtime.vectors.skeleton import POINT_SPACING, Skeleton, extract_skeleton
from mapsam_runtime.vectors.strips import StripReader
from mapsam_runtime.vectors.types import COMPONENT_FIELD, DEFAULT_MIN_CONFIDENCE, GeometryBatch

LINE_FIELDS = {"width": float, "from_node": int, "to_node": int, COMPONENT_FIELD: int}
_DEFAULT_TOLERANCE = 0.9  # Pixels
_LOW_THRESHOLD_UINT8 = 15  # Hysteresis: weak pixels above this value may connect foreground.
# In line widths:
_MAX_SPUR_LENGTH, _MAX_LINK_LENGTH, _MAX_LOOP_LENGTH = 1.5, 1.0, 4.0
_MAX_WEAK_DEFICIT = 6.0  # The integral of 1 - `compute_evidence` along a line
_MIN_COMPONENT_LENGTH = 6.0  # Lowered if the labels had shorter connected components
_MAX_WEAK_COMPONENT_LENGTH = 40.0  # A longer connected component is kept at any confidence.


def vectorise_lines(
    reader: StripReader, stats: GeometryStats | None, options: Postprocessing
) -> Iterator[GeometryBatch]:
    """Yield lines from junction to junction. `stats` is in this sheet's pixels."""
    low_threshold = THRESHOLD_UINT8 if options.max_gap == 0 else _LOW_THRESHOLD_UINT8
    skeleton = extract_skeleton(reader, low_threshold)
    if not len(skeleton.lines):
        return
    lines = merge_lines(skeleton.lines)
    skeleton.lines = lines[:0]  # Free the unmerged lines.
    for step in _LinePostprocessor(skeleton, stats, options).get_steps():
        output_lines = step(LineGraph(lines))
        lines = lines if output_lines is lines else merge_lines(output_lines)
        if not len(lines):
            return
    graph = LineGraph(lines)
    fields = {
        "width": graph.compute_line_means(skeleton.widths).round(1),
        "from_node": graph.node_ids[:, 0] + 1,
        "to_node": graph.node_ids[:, 1] + 1,
        COMPONENT_FIELD: graph.component_ids.astype(int) + 1,
    }
    tolerance = _DEFAULT_TOLERANCE if options.simplify is None else options.simplify
    lines = shapely.simplify(shapely.force_2d(lines), tolerance)
    yield GeometryBatch(lines, graph.compute_line_means(skeleton.probabilities_uint8) / 255, fields)


class _LinePostprocessor:
    def __init__(
        self, skeleton: Skeleton, stats: GeometryStats | None, options: Postprocessing
    ) -> None:
        self._skeleton, self._shape, self._options = skeleton, skeleton.shape, options
        self._stats = stats if stats and stats.geometry_type == GeometryType.LINES else None
        line_width = self._stats.width if self._stats else float(np.median(skeleton.widths))
        self._line_width, max_gap = max(2.0, line_width), options.max_gap
        self._max_gap = DEFAULT_MAX_GAP * self._line_width if max_gap is None else max_gap

    def get_steps(self) -> list[Callable[[LineGraph], Array]]:
        return [
            self._remove_small_loops,
            self._remove_spurs,
            self._remove_weak_points,
            self._remove_spurs,
            self._remove_neatline,
            self._close_gaps,
            self._merge_junctions,
            self._remove_weak_components,
            self._extend_to_edges,
        ]

    def _remove_small_loops(self, graph: LineGraph) -> Array:
        """Remove the self-loops and short parallel edges that small holes in the mask cause."""
        nodes, lengths = np.sort(graph.node_ids), graph.lengths
        max_length = _MAX_LOOP_LENGTH * self._line_width
        is_small_loop = (nodes[:, 0] == nodes[:, 1]) & (lengths < max_length)
        # In `order`, lines between the same two nodes are adjacent, by ascending length.
        order = np.lexsort((lengths, nodes[:, 1], nodes[:, 0]))
        is_duplicate = np.zeros(len(lengths), bool)
        is_duplicate[order[1:]] = (nodes[order[1:]] == nodes[order[:-1]]).all(1)
        is_small_loop |= is_duplicate & (lengths < max_length / 2)
        return _remove_lines(graph, is_small_loop & ~self._is_user_added(graph))

    def _remove_spurs(self, graph: LineGraph) -> Array:
        """Remove short dangling lines, including those that thinning produces in a blob."""
        mean_widths = graph.compute_line_means(self._skeleton.widths)
        has_dangle, has_junction = graph.degrees.min(1) == 1, graph.degrees.max(1) > 2
        is_spur = has_junction & (graph.lengths < _MAX_SPUR_LENGTH * self._line_width)
        is_blob = (mean_widths > 2 * self._line_width) & (graph.lengths < 3 * mean_widths)
        return _remove_lines(graph, has_dangle & (is_spur | is_blob) & ~self._is_user_added(graph))

    def _remove_weak_points(self, graph: LineGraph) -> Array:
        """Remove points below THRESHOLD_UINT8, except those that close a short gap."""
        probabilities_uint8 = graph.get_point_values(self._skeleton.probabilities_uint8)
        line_ids, is_strong = graph.line_ids, probabilities_uint8 > THRESHOLD_UINT8
        deficits = np.bincount(line_ids, 1 - compute_evidence(probabilities_uint8))
        deficits = deficits * (graph.lengths / graph.point_counts)
        is_long_gap = deficits[line_ids] > min(_MAX_WEAK_DEFICIT * self._line_width, self._max_gap)

        # Count the strong points between each point and either end of its line, inclusive.
        cumulative_counts, (starts, stops) = np.cumsum(is_strong), graph.endpoint_indices.T
        counts_before = cumulative_counts - (cumulative_counts - is_strong)[starts][line_ids]
        counts_after = cumulative_counts[stops][line_ids] - cumulative_counts + is_strong
        is_dangle = (graph.degrees == 1)[line_ids].T
        is_weak_end = (is_dangle[0] & (counts_before == 0)) | (is_dangle[1] & (counts_after == 0))
        return graph.remove_points(is_weak_end | (~is_strong & is_long_gap))

    def _remove_neatline(self, graph: LineGraph) -> Array:
        if self._options.keep_frame:
            return graph.lines
        return remove_neatline(graph, self._skeleton, self._line_width)

    def _close_gaps(self, graph: LineGraph) -> Array:
        is_at_edge = self._compute_edge_distances(graph) < self._line_width
        return close_gaps(graph, self._skeleton, self._line_width, self._max_gap, is_at_edge)

    def _merge_junctions(self, graph: LineGraph) -> Array:
        """Replace the nearby junctions that thinning produces at a crossing by their centroid."""
        is_link = (graph.degrees > 2).all(1) & (graph.lengths < _MAX_LINK_LENGTH * self._line_width)
        point_indices = graph.endpoint_indices.ravel()[find_first_indices(graph.node_ids.ravel())]
        nodes = graph.points[point_indices]
        cluster_ids = label_components(graph.node_ids[is_link], len(nodes))
        centroids = nodes[find_first_indices(cluster_ids)]
        for axis in (0, 1):
            centroids[:, axis] = np.bincount(cluster_ids, nodes[:, axis]) / np.bincount(cluster_ids)
        graph.points[graph.endpoint_indices] = centroids[cluster_ids[graph.node_ids]]
        return np.asarray(shapely.linestrings(graph.points, indices=graph.line_ids)[~is_link])

    def _remove_weak_components(self, graph: LineGraph) -> Array:
        line_width, options, component_ids = self._line_width, self._options, graph.component_ids
        lengths = np.bincount(component_ids, graph.lengths)
        line_means = graph.compute_line_means(self._skeleton.probabilities_uint8)
        probability_sums = np.bincount(component_ids, line_means * graph.lengths)
        min_length, min_confidence = options.min_size, options.min_confidence
        min_confidence = DEFAULT_MIN_CONFIDENCE if min_confidence is None else min_confidence
        is_weak = probability_sums < 255 * min_confidence * lengths
        is_noise = is_weak & (lengths < _MAX_WEAK_COMPONENT_LENGTH * line_width)
        max_noise_length = np.inf if min_length is None else min_length
        is_noise |= lengths < min(_MAX_SPUR_LENGTH * line_width, max_noise_length)
        if min_length is None:
            min_label_length = self._stats.min_area / line_width if self._stats else 0
            min_length = min(_MIN_COMPONENT_LENGTH * line_width, min_label_length)
        # A component at the edge may be the end of a long line on the adjacent sheet.
        is_at_edge = self._compute_edge_distances(graph).min(1) < _MAX_SPUR_LENGTH * line_width
        is_noise |= (lengths < min_length) & (np.bincount(component_ids, is_at_edge) == 0)
        is_noise &= np.bincount(component_ids, self._is_user_added(graph)) == 0
        return _remove_lines(graph, is_noise[component_ids])

    def _extend_to_edges(self, graph: LineGraph) -> Array:
        """Linearly extrapolate the lines that thinning bent and shortened at the sheet's edge."""
        point_count = math.ceil(self._line_width / POINT_SPACING)  # Points to replace
        is_at_edge = (graph.degrees == 1) & (self._compute_edge_distances(graph) < self._line_width)
        is_long_line = graph.point_counts[:, None] > 3 * point_count + 1
        line_ids, end_ids = np.nonzero(is_at_edge & is_long_line)
        dangles, strides = graph.endpoint_indices[line_ids, end_ids], 1 - 2 * end_ids
        origins = graph.points[dangles + strides * point_count, :2]
        headings = origins - graph.points[dangles + strides * 3 * point_count, :2]
        edge_distances = np.where(headings > 0, self._shape[::-1] - origins, origins)
        deltas = headings * (edge_distances / np.abs(headings).clip(min=1e-9)).min(1, keepdims=True)
        is_near = np.hypot(*deltas.T) < 3 * self._line_width  # Excludes lines parallel to the edge.
        for offset in range(point_count):
            new_points = origins + deltas * (1 - offset / point_count)
            graph.points[(dangles + strides * offset)[is_near], :2] = new_points[is_near]
        return np.asarray(shapely.linestrings(graph.points, indices=graph.line_ids))

    def _compute_edge_distances(self, graph: LineGraph) -> Array:
        return np.asarray(np.minimum(graph.endpoints, self._shape[::-1] - graph.endpoints).min(-1))

    def _is_user_added(self, graph: LineGraph) -> Array:
        return graph.compute_line_means(self._skeleton.is_added) > 0


def _remove_lines(graph: LineGraph, remove_mask: Array) -> Array:
    return graph.lines[~remove_mask] if remove_mask.any() else graph.lines
