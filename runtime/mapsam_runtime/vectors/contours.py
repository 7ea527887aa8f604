"""The exact contours of a mask's connected components, from its run-length encoding.

Each run has a downward left edge and an upward right edge. Sorted along the boundary between two
rows, the edges that end on that boundary form pairs, which link into rings. Time and memory are
proportional to the number of runs, and no polygon is split and merged again.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array
from mapsam_runtime.vectors.graphs import find_first_indices, label_components, traverse_paths
from mapsam_runtime.vectors.strips import ADDED_UINT8, ERASED_UINT8, StripReader
from mapsam_runtime.vectors.types import concatenate_columns

_STRIP_HEIGHT, _RUN_BATCH_SIZE = 64, 60_000
_CORNER_OFFSET = 0.125  # Pixels; separates diagonal neighbours, so that rings never touch.


@dataclass(frozen=True)
class Rings:
    """No ring repeats its first point. With y down, shells are anticlockwise, holes clockwise."""

    points: Array  # (points, 2), concatenated over the rings
    point_counts: Array
    component_ids: Array
    is_erased: Array  # Whether the ring borders user-erased pixels

    def select_rings(self, keep_mask: Array) -> "Rings":
        points = self.points[np.repeat(keep_mask, self.point_counts)]
        columns = self.point_counts, self.component_ids, self.is_erased
        return Rings(points, *(column[keep_mask] for column in columns))

    def compute_signed_areas(self) -> Array:
        """Return each ring's area: positive for a shell, negative for a hole."""
        x, y = self.points.round().T  # Rounding removes the corner offsets, which slant the edges.
        starts = np.cumsum(self.point_counts) - self.point_counts
        # The horizontal edges run from each even point to the next.
        return np.asarray(np.add.reduceat((x[1::2] - x[::2]).astype(float) * y[::2], starts // 2))


@dataclass(frozen=True)
class Components:
    """Complete connected components, with ids from 0."""

    rings: Rings
    pixel_counts: Array
    probability_sums: Array  # Of uint8 probabilities
    is_added: Array  # Whether the component contains user-added pixels


@dataclass(frozen=True)
class _Runs:
    edges: Array  # (runs, 2): row * stride + x of the left and the right edge
    sums: Array  # (runs, 3): pixel count, probability sum, and 1 if any pixel is user-added
    is_erased: Array  # (runs, 2): for the pixel outside each edge


@dataclass
class _Chain:
    """An open part of a ring, which continues in the rows below."""

    first_edge: int
    last_edge: int
    points: list[Array]
    is_erased: bool


def extract_components(reader: StripReader) -> Iterator[Components]:
    builder, pending_runs = _ContourBuilder(reader.shape[1] + 1), list[_Runs]()
    for top, bottom in reader.get_row_ranges(min(_STRIP_HEIGHT, reader.strip_height)):
        pending_runs.append(_encode_runs(reader, top, bottom))
        is_last_strip = bottom == reader.shape[0]
        is_batch_full = sum(len(runs.edges) for runs in pending_runs) >= _RUN_BATCH_SIZE
        if is_last_strip or is_batch_full or reader.strip_height < _STRIP_HEIGHT:
            runs, pending_runs = concatenate_columns(pending_runs), []
            # An empty row after the last one closes every ring.
            if components := builder.add_runs(runs, bottom + is_last_strip):
                yield components


def _encode_runs(reader: StripReader, top: int, bottom: int) -> _Runs:
    height, width, has_user_edits = bottom - top, reader.shape[1], reader.has_user_edits
    flat_values = np.ones(height * (width + 1) + 1, np.uint8)  # Background separates the rows.
    flat_values[1:].reshape(height, -1)[:, :-1] = reader.read_rows(top, bottom)
    mask = flat_values > THRESHOLD_UINT8
    edges = np.flatnonzero(mask[1:] != mask[:-1]).reshape(-1, 2)
    sums = np.zeros((len(edges), 3))
    sums[:, 0] = edges[:, 1] - edges[:, 0]
    if len(edges):
        foreground, starts = flat_values[mask], (np.cumsum(sums[:, 0]) - sums[:, 0]).astype(int)
        sums[:, 1] = np.add.reduceat(foreground, starts, dtype=np.uint32)
        if has_user_edits:
            sums[:, 2] = np.maximum.reduceat(foreground, starts) == ADDED_UINT8
    is_erased = (flat_values[edges + np.arange(2)] == ERASED_UINT8) & has_user_edits
    return _Runs(edges + top * (width + 1), sums, is_erased)


class _ContourBuilder:
    def __init__(self, stride: int) -> None:
        self._stride, self._top = stride, 0
        # The runs of the last row, and the incomplete components that contain those runs:
        self._last_edges, self._last_ids = np.empty((0, 2), int), np.empty(0, int)
        self._sums = np.empty((0, 3))
        self._pending_rings: list[Rings] = []
        self._by_first_edge: dict[int, _Chain] = {}
        self._by_last_edge: dict[int, _Chain] = {}

    def add_runs(self, runs: _Runs, bottom: int) -> Components | None:
        """Add the `runs` of the rows above `bottom`; return the components that they complete."""
        carry_count = len(self._last_edges)
        edges = np.concatenate([self._last_edges, runs.edges]).ravel()  # Left edges: even indices
        is_erased = np.concatenate([np.zeros(2 * carry_count, bool), runs.is_erased.ravel()])
        links, corners = self._link_edges(edges, bottom)
        self._top = bottom
        if not len(edges):
            return None

        # The graph's nodes are the runs, followed by the incomplete components.
        run_count, open_count = len(edges) // 2, len(self._sums)
        carry_links = np.column_stack([np.arange(carry_count), run_count + self._last_ids])
        ids = label_components(np.concatenate([links // 2, carry_links]), run_count + open_count)
        sums = np.zeros((ids.max() + 1, 3))
        np.add.at(sums, ids[carry_count:], np.concatenate([runs.sums, self._sums]))
        ring_batches = [_remap_ids(rings, ids[run_count:]) for rings in self._pending_rings]
        ring_batches.append(self._close_rings(edges, links, corners, ids, is_erased))

        is_in_last_row = edges[::2] // self._stride == bottom - 1
        last_row_ids, is_open = ids[:run_count][is_in_last_row], np.zeros(len(sums), bool)
        is_open[last_row_ids] = True
        new_ids = np.where(is_open, np.cumsum(is_open), np.cumsum(~is_open)) - 1
        self._last_edges = edges.reshape(-1, 2)[is_in_last_row]
        self._last_ids, self._sums = new_ids[last_row_ids], sums[is_open]
        self._pending_rings, closed_rings = [], list[Rings]()
        for rings in ring_batches:
            is_pending, rings = is_open[rings.component_ids], _remap_ids(rings, new_ids)
            for ring_list, mask in ((self._pending_rings, is_pending), (closed_rings, ~is_pending)):
                if mask.any():
                    ring_list.append(rings if mask.all() else rings.select_rings(mask))
        if not closed_rings:
            return None
        areas, value_sums, added_counts = sums[~is_open].T
        return Components(concatenate_columns(closed_rings), areas, value_sums, added_counts > 0)

    def _link_edges(self, edges: Array, bottom: int) -> tuple[Array, Array]:
        """Return pairs of consecutive edges (links, 2), and their two corners (links, 2, 2)."""
        stride, indices = self._stride, np.arange(len(edges))
        rows, is_left = edges // stride, indices % 2 == 0
        top_ends, bottom_ends = indices[rows >= self._top], indices[rows < bottom - 1]
        edge_ids = np.concatenate([top_ends, bottom_ends])
        positions = np.concatenate([edges[top_ends], edges[bottom_ends] + stride])
        is_outgoing = np.concatenate([~is_left[top_ends], is_left[bottom_ends]])
        # At equal positions, a run's end sorts before a run's start, which gives 4-connectivity.
        order = np.argsort(2 * positions + is_left[edge_ids], kind="stable")
        edge_ids, positions, is_outgoing = edge_ids[order], positions[order], is_outgoing[order]

        points = np.column_stack([positions % stride, positions // stride]).astype(np.float32)
        touching_indices = np.flatnonzero(positions[1:-1:2] == positions[2::2])
        points[2 * touching_indices + 1, 0] -= _CORNER_OFFSET
        points[2 * touching_indices + 2, 0] += _CORNER_OFFSET
        pairs = np.arange(len(edge_ids)).reshape(-1, 2)
        pairs = np.where(is_outgoing[::2, None], pairs, pairs[:, ::-1])
        return edge_ids[pairs], points[pairs]

    def _close_rings(
        self, edges: Array, links: Array, corners: Array, component_ids: Array, is_erased: Array
    ) -> Rings:
        """Return the rings that `links` close, and store the open chains."""
        edge_count = len(edges)
        link_by_edge, has_previous = np.full(edge_count, -1), np.zeros(edge_count, bool)
        link_by_edge[links[:, 0]], has_previous[links[:, 1]] = np.arange(len(links)), True
        chain_ids = label_components(links, edge_count)
        starts = find_first_indices(chain_ids)
        starts[chain_ids[~has_previous]] = np.flatnonzero(~has_previous)
        acyclic_links = links[links[:, 1] != starts[chain_ids[links[:, 1]]]]
        order, path_ids = traverse_paths(acyclic_links, edge_count, starts)

        link_ids = link_by_edge[order]
        is_turn = link_ids >= 0
        is_turn[is_turn] = corners[link_ids[is_turn], 0, 0] != corners[link_ids[is_turn], 1, 0]
        paths = Rings(
            corners[link_ids[is_turn]].reshape(-1, 2),
            2 * np.bincount(path_ids[is_turn], minlength=len(starts)),
            component_ids[starts // 2],
            np.bincount(path_ids, is_erased[order]) > 0,
        )
        is_closed = has_previous[starts]
        rings, open_paths = [paths.select_rings(is_closed)], paths.select_rings(~is_closed)
        first_edges = edges[starts[~is_closed]].tolist()
        last_edges = edges[order[np.cumsum(np.bincount(path_ids)) - 1]][~is_closed].tolist()
        path_points = np.split(open_paths.points, np.cumsum(open_paths.point_counts)[:-1])
        for index, component_id in enumerate(open_paths.component_ids):
            end_edges, points = (first_edges[index], last_edges[index]), path_points[index].copy()
            if chain := self._join_chain(_Chain(*end_edges, [points], open_paths.is_erased[index])):
                ring = np.concatenate(chain.points)
                rings.append(Rings(ring, *np.atleast_1d(len(ring), component_id, chain.is_erased)))
        return concatenate_columns(rings)

    def _join_chain(self, chain: _Chain) -> _Chain | None:
        """Join `chain` to the stored chains that share an end edge; return a closed ring."""
        if predecessor := self._by_last_edge.pop(chain.first_edge, None):
            del self._by_first_edge[predecessor.first_edge]
            if (chain := _extend_chain(predecessor, chain)).first_edge == chain.last_edge:
                return chain
        if successor := self._by_first_edge.pop(chain.last_edge, None):
            del self._by_last_edge[successor.last_edge]
            chain = _extend_chain(chain, successor)
        self._by_first_edge[chain.first_edge] = self._by_last_edge[chain.last_edge] = chain
        return None


def _extend_chain(chain: _Chain, successor: _Chain) -> _Chain:
    chain.points += successor.points
    chain.last_edge, chain.is_erased = successor.last_edge, chain.is_erased or successor.is_erased
    return chain


def _remap_ids(rings: Rings, new_ids: Array) -> Rings:
    return Rings(rings.points, rings.point_counts, new_ids[rings.component_ids], rings.is_erased)
