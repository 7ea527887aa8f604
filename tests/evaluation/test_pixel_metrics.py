import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mapsam_edge.evaluation.pixel_metrics import PixelCounts, compute_mean_iou, pool_pixel_counts
from mapsam_edge.labels.sample import Sample


def test_pixel_counts_match_manual_calculation():
    predicted_mask, label_mask = np.zeros((2, 10, 10), bool)
    predicted_mask[2:4] = predicted_mask[9, :5] = label_mask[3:6] = True
    actual = PixelCounts.from_masks(predicted_mask, label_mask, np.ones_like(label_mask), 1)
    expected = {"precision": 10 / 25, "recall": 10 / 30, "f1": 20 / 55, "iou": 10 / 45}
    assert actual.scores == pytest.approx(expected)
    expected = {"precision": 20 / 25, "recall": 20 / 30, "f1": 8 / 11}
    assert actual.tolerant_scores == pytest.approx(expected)
    assert actual.background_iou == pytest.approx(55 / 90)
    assert actual.kappa == pytest.approx((0.65 - 0.6) / (1 - 0.6))


def test_pixel_counts_score_zero_for_empty_masks():
    empty_mask = np.zeros((4, 4), bool)
    assert set(PixelCounts.from_masks(empty_mask, empty_mask, ~empty_mask).scores.values()) == {0}


@settings(max_examples=30)
@given(arrays(bool, (3, 6, 5, 2)), st.integers(1, 5))
def test_pool_pixel_counts_equals_counts_of_concatenated_samples(masks, split_row):
    predicted_mask, label_mask, valid_mask = masks
    sample = Sample("", np.zeros((6, 5, 3), np.uint8), label_mask * np.uint8(255), valid_mask)
    windows = np.s_[:split_row, :], np.s_[split_row:, :]
    predictions = (np.where(predicted_mask[window], 128, 127) for window in windows)
    actual = pool_pixel_counts(map(sample.crop_window, windows), predictions)
    assert actual == [PixelCounts.from_masks(*masks[..., index]) for index in range(2)]


def test_compute_mean_iou_ignores_unlabelled_features():
    unlabelled_counts = PixelCounts(predicted=5, valid=10)
    assert compute_mean_iou([PixelCounts(1, 2, 1, 10), unlabelled_counts]) == 0.5
    assert compute_mean_iou([unlabelled_counts]) is None
    assert compute_mean_iou(pool_pixel_counts([], [])) is None
