"""Close gaps in lines, using the lines' directions and the probabilities in each gap."""

from itertools import chain

import numpy as np
import shapely
from scipy.spatial import KDTree

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array
from mapsam_runtime.vectors.graphs import find_first_indices
from mapsam_runtime.vectors.line_graph import LineGraph
from mapsam_runtime.vectors.skeleton import Skeleton
from mapsam_runtime.vectors.strips import ERASED_UINT8

# The longest gaps that are closed, in line widths:
_MAX_EMPTY_GAP = 3.0  # At probability 0
DEFAULT_MAX_GAP = 12.0  # At probabilities just below the threshold
_MIN_DETOUR_RATIO = 3.0  # Path length over bridge length, for a bridge from a line to itself
_MIN_COSINE = np.cos(np.radians(60))  # Between a bridge and its dangle's heading
_FACING_COST_FACTOR = 0.5  # For two dangles with opposite headings
_DANGLE_BATCH_SIZE, _SAMPLES_PER_BRIDGE = 500, 9


def compute_evidence(probabilities_uint8: Array) -> Array:
    """Return a score from 0, at probability 0, to 1, at or above the threshold."""
    return np.asarray(np.sqrt(np.minimum(probabilities_uint8 / THRESHOLD_UINT8, 1)))


def close_gaps(
    graph: LineGraph, skeleton: Skeleton, line_width: float, max_gap: float, is_at_edge: Array
) -> Array:
    """Bridge each dangle to the lowest-cost point along its heading, and split the line there.

    `is_at_edge` (lines, 2) marks the endpoints at the sheet's edge, which are not bridged.
    """
    is_dangle = (graph.degrees == 1) & (graph.lengths >= line_width)[:, None] & ~is_at_edge
    dangles, points = graph.endpoint_indices[is_dangle], graph.points[:, :2]
    if not len(dangles) or not max_gap:
        return graph.lines
    headings, (line_ids, end_ids) = np.zeros_like(points), np.nonzero(is_dangle)
    headings[dangles] = graph.compute_headings(line_ids, end_ids, 2 * line_width)
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    max_cost = max(_MAX_EMPTY_GAP * line_width, max_gap * _MAX_EMPTY_GAP / DEFAULT_MAX_GAP)

    def find_best_bridges(dangle_batch: Array) -> tuple[Array, Array, Array, Array]:
        """Return source and target point indices, costs, and mean uint8 probabilities."""
        neighbours = tree.query_ball_point(points[dangle_batch], max_gap, return_sorted=True)
        sources = np.repeat(dangle_batch, [len(indices) for indices in neighbours])
        targets = np.fromiter(chain.from_iterable(neighbours), int)
        deltas = points[targets] - points[sources]
        lengths = np.hypot(*deltas.T)
        spacing = (graph.lengths / graph.point_counts)[graph.line_ids[sources]]
        is_valid = np.abs(sources - targets) * spacing > _MIN_DETOUR_RATIO * lengths
        is_valid |= graph.line_ids[sources] != graph.line_ids[targets]
        is_valid &= (deltas * headings[sources]).sum(1) > _MIN_COSINE * lengths
        sources, targets = sources[is_valid], targets[is_valid]
        deltas, lengths = deltas[is_valid], lengths[is_valid]

        fractions = np.linspace(0, 1, _SAMPLES_PER_BRIDGE + 2)[1:-1, None]
        samples = skeleton.sample_overview(points[sources, None] + fractions * deltas[:, None])
        deficits = lengths * (1 - compute_evidence(samples).mean(1))
        costs = np.maximum(deficits, lengths * _MAX_EMPTY_GAP / DEFAULT_MAX_GAP)
        costs[(deltas * headings[targets]).sum(1) < -_MIN_COSINE * lengths] *= _FACING_COST_FACTOR
        is_allowed = costs <= max_cost
        if skeleton.has_user_edits:
            is_allowed &= (samples != ERASED_UINT8).all(1)

        costs = np.where(is_allowed, costs + lengths / 4, np.inf)
        order = np.argsort(costs, kind="stable")[: np.count_nonzero(is_allowed)]
        indices = order[find_first_indices(sources[order])]
        return sources[indices], targets[indices], costs[indices], samples[indices].mean(1)

    batches = np.array_split(dangles, len(dangles) // _DANGLE_BATCH_SIZE + 1)
    columns = zip(*map(find_best_bridges, batches), strict=True)
    sources, targets, costs, mean_probabilities = map(np.concatenate, columns)
    if not len(selected_indices := _select_bridges(sources, targets, costs)):
        return graph.lines
    sources, targets = sources[selected_indices], targets[selected_indices]
    # Each bridge gets a midpoint, whose z refers to the mean probability along the bridge.
    point_ids = skeleton.add_points(mean_probabilities[selected_indices], line_width)
    midpoints = np.column_stack([(points[sources] + points[targets]) / 2, point_ids])
    bridges = np.stack([graph.points[sources], midpoints, graph.points[targets]], 1)
    return np.concatenate([graph.split_lines(targets), shapely.linestrings(bridges)])


def _select_bridges(sources: Array, targets: Array, costs: Array) -> Array:
    """Select bridges by ascending cost, skipping those whose source is already connected."""
    order = np.argsort(costs, kind="stable")
    selected_indices, connected_points = [], set()
    bridges = zip(order, sources[order].tolist(), targets[order].tolist(), strict=True)
    for index, source, target in bridges:
        if source not in connected_points:
            selected_indices.append(index)
            connected_points |= {source, target}
    return np.array(selected_indices, int)
