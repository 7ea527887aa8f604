"""Deterministic selection of regions and tiles for validation, plots and INT8 calibration."""

import math
from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np

from mapsam_edge.inputs.patches import crop_or_pad
from mapsam_edge.labels.sample import Sample
from mapsam_runtime.arrays import Array

_REGION_SIZE = 1344  # Pixels: large enough for whole polygons and long routes
_VALIDATION_PIXELS = 128 * 224**2


def count_valid_pixels(samples: Sequence[Sample]) -> int:
    return sum(int(np.count_nonzero(sample.label_valid_mask.any(2))) for sample in samples)


def select_validation_regions(samples: Sequence[Sample]) -> list[Sample]:
    """Return whole samples or large crops of them, about `_VALIDATION_PIXELS` in total."""
    regions = _split_tiles(samples, _REGION_SIZE)
    regions = [regions[index] for index in np.random.default_rng(0).permutation(len(regions))]
    pixel_counts = np.cumsum([math.prod(region.shape) for region in regions])
    return regions[: np.searchsorted(pixel_counts, _VALIDATION_PIXELS) + 1]


def select_stratified_tiles(samples: Sequence[Sample], tile_size: int, limit: int) -> list[Sample]:
    """Select round-robin over the features, then add background tiles, up to `limit` in total."""
    tiles = _split_tiles(samples, tile_size)
    has_feature = np.array([tile.foreground.max((0, 1)) for tile in tiles])  # (tiles, features)
    order = np.random.default_rng(0).permutation(len(tiles))
    index_rows = zip_longest(*(order[column[order]] for column in has_feature.T))
    positive_indices = [index for index in dict.fromkeys(chain(*index_rows)) if index is not None]
    negative_indices = order[~has_feature.max(1)[order]].tolist()
    indices = positive_indices[: limit - min(len(negative_indices), limit // 6)] + negative_indices
    return [_pad_tile(tiles[index], tile_size) for index in indices[:limit]]


def build_calibration_tiles(
    samples: Sequence[Sample], tile_size: int, limit: int, downsample_factor: int
) -> Array:
    """Return uint8 (N, H, W, 3) tiles, upsampled from the working scale to full scale."""
    tiles = np.stack([tile.pixels for tile in select_stratified_tiles(samples, tile_size, limit)])
    return tiles.repeat(downsample_factor, 1).repeat(downsample_factor, 2)


def _split_tiles(samples: Sequence[Sample], tile_size: int) -> list[Sample]:
    return [tile for sample in samples for tile in sample.split_tiles(tile_size, cover_edges=True)]


def _pad_tile(tile: Sample, tile_size: int) -> Sample:
    pixels, label = crop_or_pad(tile.pixels, tile_size), crop_or_pad(tile.label, tile_size)
    valid_mask = crop_or_pad(tile.label_valid_mask, tile_size, "constant")
    return Sample(tile.name, pixels, label, valid_mask)
