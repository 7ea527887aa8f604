"""Pixel metrics of a predicted mask against a label."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import repeat
from statistics import fmean
from typing import Self

import numpy as np
from scipy import ndimage

from mapsam_edge.labels.sample import Sample
from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Mask, compute_iou_from_counts


def _compute_ratio(numerator: float, denominator: float) -> float:
    """Return 0 if `denominator` is 0, following the MapSAM authors' evaluation."""
    return numerator / denominator if denominator else 0.0


@dataclass(frozen=True)
class PixelCounts:
    true_positive: int = 0
    predicted: int = 0  # Every field is a number of pixels within the valid mask.
    labelled: int = 0
    valid: int = 0
    predicted_within_tolerance: int = 0  # Predicted pixels within `tolerance` of a label
    labelled_within_tolerance: int = 0  # Labelled pixels within `tolerance` of a prediction

    @classmethod
    def from_masks(
        cls, prediction: Mask, label: Mask, valid_mask: Mask, tolerance: int = 0
    ) -> Self:
        prediction, label = prediction & valid_mask, label & valid_mask
        masks = [prediction & label, prediction, label, valid_mask]
        if tolerance:
            kernel_offsets = np.mgrid[-tolerance : tolerance + 1, -tolerance : tolerance + 1]
            disc_kernel = np.hypot(*kernel_offsets) <= tolerance
            for mask, target_mask in ((prediction, label), (label, prediction)):
                masks.append(mask & ndimage.binary_dilation(target_mask, disc_kernel, mask=mask))
        return cls(*(int(np.count_nonzero(mask)) for mask in masks))

    def __add__(self, other: "PixelCounts") -> "PixelCounts":
        return PixelCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def iou(self) -> float:
        return compute_iou_from_counts(self.true_positive, self.predicted, self.labelled) or 0.0

    @property
    def error_count(self) -> int:
        return self.predicted + self.labelled - 2 * self.true_positive

    @property
    def kappa(self) -> float:
        """Cohen's kappa: 1 for perfect agreement, and 0 for chance agreement."""
        chance_overlap = _compute_ratio(self.predicted * self.labelled, self.valid)
        chance_count = self.predicted + self.labelled - 2 * chance_overlap  # Expected error count
        return 1 - self.error_count / chance_count if chance_count else float(not self.error_count)

    @property
    def background_iou(self) -> float:
        true_negative_count = self.valid - self.true_positive - self.error_count
        background_counts = self.valid - self.predicted, self.valid - self.labelled
        return compute_iou_from_counts(true_negative_count, *background_counts) or 0.0

    @property
    def scores(self) -> dict[str, float]:
        return self._compute_scores(self.true_positive, self.true_positive) | {"iou": self.iou}

    @property
    def tolerant_scores(self) -> dict[str, float]:
        return self._compute_scores(self.predicted_within_tolerance, self.labelled_within_tolerance)

    def _compute_scores(self, correct_count: int, recalled_count: int) -> dict[str, float]:
        precision = _compute_ratio(correct_count, self.predicted)
        recall = _compute_ratio(recalled_count, self.labelled)
        f1 = _compute_ratio(2 * precision * recall, precision + recall)
        return {"precision": precision, "recall": recall, "f1": f1}


def pool_pixel_counts(
    samples: Iterable[Sample], predictions: Iterable[Array], tolerance: int = 0
) -> list[PixelCounts]:
    """Sum counts over `samples`, per feature. `predictions` are uint8 (H, W, features) arrays."""
    sample_counts = []
    for sample, probabilities_uint8 in zip(samples, predictions, strict=True):
        masks = probabilities_uint8 > THRESHOLD_UINT8, sample.foreground, sample.label_valid_mask
        channels = [np.moveaxis(mask, 2, 0) for mask in masks]
        sample_counts.append(list(map(PixelCounts.from_masks, *channels, repeat(tolerance))))
    return [sum(counts, PixelCounts()) for counts in zip(*sample_counts, strict=True)]


def compute_mean_iou(feature_counts: Iterable[PixelCounts]) -> float | None:
    """Average the IoU of the features that have labelled pixels; None if there are none."""
    ious = [counts.iou for counts in feature_counts if counts.labelled]
    return fmean(ious) if ious else None
