"""The uncertainty measures, and the quantisation of probabilities."""

import numpy as np
import pytest

from mapsam_runtime.arrays import THRESHOLD_UINT8
from mapsam_runtime.results.saved_mask import quantise_probabilities
from mapsam_runtime.results.uncertainty import (
    compute_error_probabilities,
    compute_interior_uncertainty,
    compute_mean_variance,
)


def test_error_probabilities_peak_at_threshold():
    actual = compute_error_probabilities(np.array([0, 10, 127, 128, 245, 255], np.uint8))
    assert (actual.dtype, actual.tolist()) == (np.uint8, [0, 10, 127, 127, 10, 0])


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (20, 0), (102, 0.3), (204, 0.1), (255, 0)])
def test_interior_uncertainty_subtracts_noise_probability(value, expected):
    actual = compute_interior_uncertainty(np.full((16, 16, 2), value, np.uint8))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_interior_uncertainty_ignores_edges_of_confident_objects():
    confident_line = np.zeros((40, 40, 1), np.uint8)
    confident_line[18:23], confident_line[19:22] = 128, 255
    uncertain_line = confident_line // 2
    line_uncertainty = compute_interior_uncertainty(uncertain_line)
    assert compute_interior_uncertainty(confident_line) == 0 < line_uncertainty
    assert compute_interior_uncertainty(255 - uncertain_line) == pytest.approx(line_uncertainty)


def test_mean_variance_averages_bernoulli_variance():
    actual = compute_mean_variance(np.array([0, 51, 255, 204], np.uint8))
    assert actual == pytest.approx(0.08)


def test_quantise_probabilities_preserves_threshold_and_range():
    probabilities = np.arange(256, dtype=np.uint8)
    actual = quantise_probabilities(probabilities)
    np.testing.assert_array_equal(actual > THRESHOLD_UINT8, probabilities > THRESHOLD_UINT8)
    assert (len(set(actual)), actual.min(), actual.max()) == (32, 0, 255)
