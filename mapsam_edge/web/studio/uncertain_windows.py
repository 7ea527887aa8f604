"""Ranks the windows of a saved mask by uncertainty, for review."""

from functools import lru_cache
from itertools import product

from mapsam_edge.web.studio.tile_cache import TILE_SIZE, TilePyramid
from mapsam_runtime.results.mask_statistics import CROP_SIZE
from mapsam_runtime.results.uncertainty import NOISE_PROBABILITY, compute_interior_uncertainty
from mapsam_runtime.sheets.source import Window

_WINDOWS_PER_SELECTION, _MAX_WINDOW_COUNT = 15, 50


@lru_cache(maxsize=2)
def find_uncertain_windows(pyramid: TilePyramid) -> list[Window]:
    """Return at most `_MAX_WINDOW_COUNT` windows of `pyramid`, by descending uncertainty."""
    origins = list(product(*(range(0, length, CROP_SIZE) for length in pyramid.shape)))
    scores = {}
    for top, left in origins:
        tile = pyramid.read_probabilities(0, top // TILE_SIZE, left // TILE_SIZE)
        crop = tile[top % TILE_SIZE :, left % TILE_SIZE :][:CROP_SIZE:2, :CROP_SIZE:2, None]
        if crop.max() > 255 * NOISE_PROBABILITY and (score := compute_interior_uncertainty(crop)):
            scores[Window(top, left, CROP_SIZE, CROP_SIZE)] = score
    window_count = min(_MAX_WINDOW_COUNT, len(origins) // _WINDOWS_PER_SELECTION)
    return sorted(scores, key=lambda window: -scores[window])[:window_count]
