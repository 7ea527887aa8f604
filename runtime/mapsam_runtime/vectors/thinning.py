"""Guo-Hall thinning that visits only foreground pixels, as masks are sparse."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Mask

# An iteration erodes one pixel from one side. Regions that need more iterations are removed.
_WEAK_ITERATION_COUNT, _STRONG_ITERATION_COUNT = 40, 72
MAX_RADIUS = _WEAK_ITERATION_COUNT + _STRONG_ITERATION_COUNT  # Of the support, in pixels
_ALL_NEIGHBOURS = 0b1111_1111


def thin_mask(probabilities_uint8: Array, low_threshold: int) -> Array:
    """Return the sorted flat indices of the centre lines. The input must be zero-padded.

    Weak pixels, between `low_threshold` and 127, are removed first unless they connect foreground.
    Weak pixels therefore close gaps, but never shift a line off the mask.
    """
    thinner = _Thinner(probabilities_uint8, low_threshold)
    thinner.run_iterations(_WEAK_ITERATION_COUNT, max_value=THRESHOLD_UINT8, keep_endpoints=False)
    thinner.run_iterations(_STRONG_ITERATION_COUNT, max_value=255, keep_endpoints=True)
    return thinner.indices


class _Thinner:
    def __init__(self, probabilities_uint8: Array, low_threshold: int) -> None:
        stride, self._values = probabilities_uint8.shape[1], probabilities_uint8.ravel()
        flat_mask = self._values > low_threshold
        # Clockwise from north. Bit k of a pixel's code is set if neighbour k is foreground.
        self._offsets = [-stride, 1 - stride, 1, stride + 1, stride, stride - 1, -1, -stride - 1]
        self.indices = np.flatnonzero(flat_mask)
        codes = np.zeros(len(self.indices), np.uint8)
        for bit, offset in enumerate(self._offsets):
            codes |= flat_mask.take(self.indices + offset).view(np.uint8) * np.uint8(1 << bit)
        self._codes = np.zeros(flat_mask.size, np.uint8)  # 0 for background and isolated pixels
        self._codes[self.indices] = codes
        flat_mask[self.indices] = False
        self._is_visited = flat_mask

    def run_iterations(self, iteration_count: int, max_value: int, keep_endpoints: bool) -> None:
        """Remove only pixels whose uint8 probability is at most `max_value`."""

        def filter_by_value(indices: Array) -> Array:
            return indices if max_value == 255 else indices[self._values.take(indices) <= max_value]

        codes, removal_tables = self._codes, _build_removal_tables(keep_endpoints)
        is_removable = removal_tables[0] | removal_tables[1]
        frontier = [self.indices]
        for iteration in range(iteration_count):
            candidates = self._concatenate_unique(
                filter_by_value(batch[is_removable.take(codes.take(batch))]) for batch in frontier
            )
            if not len(candidates):
                break
            remove_mask = removal_tables[iteration % 2].take(codes.take(candidates))
            frontier = [candidates[~remove_mask], *self._remove_pixels(candidates[remove_mask])]
        else:
            interior_indices = self.indices[codes.take(self.indices) == _ALL_NEIGHBOURS]
            neighbours = self._remove_pixels(filter_by_value(interior_indices))
            self._remove_pixels(filter_by_value(np.unique(np.concatenate(neighbours))))
        self.indices = self.indices[codes.take(self.indices) > 0]

    def _concatenate_unique(self, arrays: Iterable[Array]) -> Array:
        """Return the union of duplicate-free `arrays`. `np.unique` would double the run time."""
        unique_arrays = []
        for array in arrays:
            unique_arrays.append(array[~self._is_visited.take(array)])
            self._is_visited[array] = True
        indices = np.concatenate(unique_arrays)
        self._is_visited[indices] = False
        return indices

    def _remove_pixels(self, indices: Array) -> list[Array]:
        """Clear `indices`, and return their remaining neighbours, by direction."""
        codes, remaining_neighbours = self._codes, []
        codes[indices] = 0
        for bit, offset in enumerate(self._offsets):
            neighbours = indices + offset
            neighbour_codes = codes.take(neighbours)
            codes[neighbours] = neighbour_codes & np.uint8(_ALL_NEIGHBOURS ^ (1 << (bit + 4) % 8))
            remaining_neighbours.append(neighbours[neighbour_codes > 0])
        return remaining_neighbours


@cache
def _build_removal_tables(keep_endpoints: bool) -> tuple[Mask, Mask]:
    """Return lookup tables by neighbour code, for the even and the odd iterations."""
    n, ne, e, se, s, sw, w, nw = ((np.arange(256) >> bit) % 2 == 1 for bit in range(8))
    connectivity = np.sum([~n & (ne | e), ~e & (se | s), ~s & (sw | w), ~w & (nw | n)], 0)
    neighbour_count = np.minimum(
        np.sum([nw | n, ne | e, se | s, sw | w], 0), np.sum([n | ne, e | se, s | sw, w | nw], 0)
    )
    is_simple = (connectivity == 1) & (neighbour_count > keep_endpoints) & (neighbour_count <= 3)
    return is_simple & ~((s | sw | ~nw) & w), is_simple & ~((n | ne | ~se) & e)
