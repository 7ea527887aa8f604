"""Extract a mask's centre lines as pixel chains that end at junctions and strip boundaries."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array
from mapsam_runtime.vectors.graphs import find_first_indices, label_components, traverse_paths
from mapsam_runtime.vectors.strips import ADDED_UINT8, StripReader
from mapsam_runtime.vectors.thinning import MAX_RADIUS, thin_mask

POINT_SPACING = 3  # Pixels between the points of a line; subsampling reduces memory and noise.
_HALO_HEIGHT = MAX_RADIUS + 4
_MAX_RAY_LENGTH, _THREAD_COUNT, _MAX_OVERVIEW_PIXEL_COUNT = 48, 2, 64e6


@dataclass
class Skeleton:
    """The z coordinate of each point of `lines` indexes `probabilities_uint8` and `widths`."""

    lines: Array
    probabilities_uint8: Array
    widths: Array
    overview: Array  # The sheet's uint8 probabilities, subsampled by `overview_stride`
    overview_stride: int
    shape: tuple[int, int]  # Of the sheet
    has_user_edits: bool

    @property
    def is_added(self) -> Array:
        return np.asarray((self.probabilities_uint8 == ADDED_UINT8) & self.has_user_edits)

    def add_points(self, probabilities_uint8: Array, line_width: float) -> Array:
        """Append the attributes of new points, and return their z coordinates."""
        start, new_values = len(self.widths), probabilities_uint8.astype(np.uint8)
        self.probabilities_uint8 = np.append(self.probabilities_uint8, new_values)
        self.widths = np.append(self.widths, np.full(len(new_values), line_width, np.float32))
        return np.arange(start, len(self.widths))

    def sample_overview(self, points: Array) -> Array:
        """Return the uint8 probabilities nearest to `points` (..., 2), as x and y."""
        columns, rows = np.moveaxis((points / self.overview_stride).round().astype(int), -1, 0)
        height, width = self.overview.shape
        return np.asarray(self.overview[rows.clip(0, height - 1), columns.clip(0, width - 1)])


class _ThinnedStrip(NamedTuple):
    top: int
    bottom: int
    halo_top: int
    padded_strip: Array  # uint8 probabilities from row `halo_top`, with a 1 px border of zeros
    centre_indices: Array  # Flat indices into `padded_strip`


def extract_skeleton(reader: StripReader, low_threshold: int) -> Skeleton:
    """Thin the foreground, connected through pixels above the uint8 `low_threshold`."""
    height, width = shape = reader.shape
    stride = max(2, math.ceil(math.sqrt(height * width / _MAX_OVERVIEW_PIXEL_COUNT)))
    overview = np.empty((math.ceil(height / stride), math.ceil(width / stride)), np.uint8)
    chains, probabilities, widths = [np.empty(0, object)], [np.empty(0, np.uint8)], [np.empty(0)]
    shared_columns, point_count = np.empty(0, int), 0
    for top, bottom, halo_top, padded_strip, centre_indices in _thin_strips(reader, low_threshold):
        window = padded_strip[1:-1, 1:-1]
        row_slice = slice(top + -top % stride - halo_top, bottom - halo_top, stride)
        overview[math.ceil(top / stride) : math.ceil(bottom / stride)] = window[row_slice, ::stride]
        rows, columns = np.divmod(centre_indices, width + 2)
        rows, columns = rows + halo_top - 1, columns - 1
        is_in_strip = (rows >= top) & (rows < bottom)
        # Each strip includes the last row of the previous strip, so that their chains connect.
        rows = np.concatenate([np.full(len(shared_columns), top - 1), rows[is_in_strip]])
        columns = np.concatenate([shared_columns, columns[is_in_strip]])
        shared_columns = columns[rows == bottom - 1]

        if len(edges := _find_adjacent_pixels(rows - top + 1, columns, width)):
            indices, chain_ids = _build_chains(edges, (rows == top - 1) | (rows == bottom - 1))
            rows, columns = rows[indices], columns[indices]
            z = np.arange(point_count, point_count := point_count + len(indices))
            chains.append(shapely.linestrings(columns + 0.5, rows + 0.5, z, indices=chain_ids))
            probabilities.append(window[rows - halo_top, columns])
            widths.append(_estimate_widths(padded_strip, rows - halo_top + 1, columns + 1))
    lines, values, point_widths = map(np.concatenate, (chains, probabilities, widths))
    return Skeleton(lines, values, point_widths, overview, stride, shape, reader.has_user_edits)


def _thin_strips(reader: StripReader, low_threshold: int) -> Iterator[_ThinnedStrip]:
    def thin_strip(top: int, bottom: int, halo_top: int, window: Array) -> _ThinnedStrip:
        window = np.pad(window, 1)
        return _ThinnedStrip(top, bottom, halo_top, window, thin_mask(window, low_threshold))

    futures: deque[Future[_ThinnedStrip]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for top, bottom in reader.get_row_ranges(reader.strip_height):
            halo_top = max(0, top - _HALO_HEIGHT)
            window = reader.read_rows(halo_top, min(reader.shape[0], bottom + _HALO_HEIGHT))
            futures.append(pool.submit(thin_strip, top, bottom, halo_top, window))
            if len(futures) > _THREAD_COUNT:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _estimate_widths(probabilities_uint8: Array, rows: Array, columns: Array) -> Array:
    """Estimate the line width at each pixel from its horizontal and vertical run lengths."""
    row_stride, flat_values = probabilities_uint8.shape[1], probabilities_uint8.ravel()
    inverse_squares = np.zeros(len(rows))
    for stride in (1, row_stride):
        run_lengths = np.ones(len(rows))
        for offset in (stride, -stride):
            active_rays, positions = np.arange(len(rows)), rows * row_stride + columns
            for _ in range(_MAX_RAY_LENGTH):
                positions = positions + offset
                is_foreground = flat_values.take(positions) > THRESHOLD_UINT8
                active_rays, positions = active_rays[is_foreground], positions[is_foreground]
                run_lengths[active_rays] += 1
        inverse_squares += run_lengths**-2
    return (inverse_squares**-0.5).astype(np.float32)


def _find_adjacent_pixels(rows: Array, columns: Array, width: int) -> Array:
    """Return (edges, 2) indices of 8-connected pixels, omitting redundant diagonals."""
    stride = width + 1
    keys = rows * stride + columns

    def find_neighbours(offset: int) -> Array:
        indices = np.searchsorted(keys, keys + offset).clip(max=len(keys) - 1)
        return np.where(keys[indices] == keys + offset, indices, -1)

    left_ids, right_ids, lower_ids = map(find_neighbours, (-1, 1, stride))
    neighbours = [
        np.where(rows > 0, right_ids, -1),  # The previous strip has the shared row's edges.
        lower_ids,
        np.where((lower_ids < 0) & (left_ids < 0), find_neighbours(stride - 1), -1),
        np.where((lower_ids < 0) & (right_ids < 0), find_neighbours(stride + 1), -1),
    ]
    edges = [np.column_stack([np.flatnonzero(ids >= 0), ids[ids >= 0]]) for ids in neighbours]
    return np.concatenate(edges)


def _build_chains(edges: Array, is_on_boundary: Array) -> tuple[Array, Array]:
    """Return the indices of the subsampled pixels in chain order, and their chain ids."""
    pixel_count = len(is_on_boundary)
    is_end = (np.bincount(edges.ravel(), minlength=pixel_count) != 2) | is_on_boundary
    # A cycle has no endpoint, so its first pixel is used as the endpoint.
    component_ids = label_components(edges, pixel_count)
    is_end[find_first_indices(component_ids)[np.bincount(component_ids, is_end) == 0]] = True

    # Duplicating each endpoint per incident edge decomposes the graph into simple paths.
    is_incident = is_end[edges]
    pixel_by_node = np.concatenate([np.arange(pixel_count), edges[is_incident]])
    edges[is_incident] = duplicates = np.arange(pixel_count, len(pixel_by_node))
    starts = duplicates[find_first_indices(label_components(edges, len(pixel_by_node))[duplicates])]
    nodes, chain_ids = traverse_paths(edges, len(pixel_by_node), starts)
    keep_mask = (nodes >= pixel_count) | (np.arange(len(nodes)) % POINT_SPACING == 0)
    return pixel_by_node[nodes[keep_mask]], chain_ids[keep_mask]
