"""Uncertainty measures of uint8 probabilities (0 to 255)."""

import numpy as np

from mapsam_runtime.arrays import Array

NOISE_PROBABILITY = 0.1  # A model in early training predicts up to this for the background.
_CONFIDENT_PROBABILITY = 0.85
_EDGE_FILTER_SIZE = 7, 7, 1


def compute_error_probabilities(probabilities_uint8: Array) -> Array:
    """Return min(p, 1 - p) as uint8: the probability that each thresholded pixel is incorrect."""
    error_probabilities: Array = np.minimum(probabilities_uint8, 255 - probabilities_uint8)
    return error_probabilities


def compute_interior_uncertainty(probabilities_uint8: Array) -> float:
    """Return the mean error probability above `NOISE_PROBABILITY` of an (H, W, features) array.

    Edges of confident objects count as 0, or the result would only measure the object count.
    """
    from scipy import ndimage  # Slow to import, and inference does not need it.

    probabilities = probabilities_uint8 / np.float32(255)
    uncertainty = (np.minimum(probabilities, 1 - probabilities) - NOISE_PROBABILITY).clip(0)
    is_edge = ndimage.maximum_filter(probabilities, _EDGE_FILTER_SIZE) > _CONFIDENT_PROBABILITY
    is_edge &= ndimage.minimum_filter(probabilities, _EDGE_FILTER_SIZE) < 1 - _CONFIDENT_PROBABILITY
    return float(np.mean(uncertainty * ~is_edge))


def compute_mean_variance(probabilities_uint8: Array) -> float:
    """Return the mean Bernoulli variance p * (1 - p), from 0 to 0.25."""
    probabilities = probabilities_uint8 / 255
    return float(np.mean(probabilities * (1 - probabilities)))
