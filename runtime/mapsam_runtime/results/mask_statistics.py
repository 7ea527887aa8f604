"""Accumulates a mask's pixel counts, its uncertainty and its most uncertain windows."""

from dataclasses import dataclass

import numpy as np

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Pixels
from mapsam_runtime.results.overview import Overview
from mapsam_runtime.results.record import PixelCounts, ReviewStatistics, WindowOrigin
from mapsam_runtime.results.uncertainty import compute_error_probabilities
from mapsam_runtime.sheets.source import STRIP_HEIGHT
from mapsam_runtime.tiling.pipeline import PredictedStrip

CROP_SIZE = STRIP_HEIGHT  # The width and height of an uncertain window, in pixels
_MAX_CROPS = 4
_STRIDE = 2  # Uncertainty is sampled at this stride on both axes.
_NOISE_THRESHOLD_UINT8 = 8  # Lower probabilities are background noise, and are treated as 0.


@dataclass(frozen=True)
class UncertainCrop:
    error_sum: int
    origin: WindowOrigin
    pixels: Pixels
    mask: Array


class MaskStatistics:
    def __init__(self, overview: Overview) -> None:
        self.overview = overview
        self.crops: list[UncertainCrop] = []  # By descending `error_sum`
        self._valid_count = self._foreground_count = 0
        self._error_sum = self._union_sum = 0  # Sums of uint8 probabilities

    def add_strip(self, strip: PredictedStrip, mask: Array) -> None:
        valid_mask = strip.valid_mask
        self._valid_count += mask.size if valid_mask is None else int(np.count_nonzero(valid_mask))
        self._foreground_count += int(np.count_nonzero(mask))

        probabilities = np.ascontiguousarray(strip.probabilities_uint8[::_STRIDE, ::_STRIDE])
        probabilities = probabilities * (probabilities >= _NOISE_THRESHOLD_UINT8)
        column_errors = compute_error_probabilities(probabilities).sum(0, np.uint32)
        self._error_sum += int(column_errors.sum())
        # Expected union with the ground truth: 1 per foreground pixel, else its probability.
        union = np.maximum(probabilities, (probabilities > THRESHOLD_UINT8) * np.uint8(255))
        self._union_sum += int(union.sum(0, np.uint32).sum())
        self._update_crops(strip, mask, column_errors)

    @property
    def pixel_counts(self) -> PixelCounts:
        return PixelCounts(self._valid_count, self._foreground_count)

    @property
    def review_statistics(self) -> ReviewStatistics:
        return ReviewStatistics(
            uncertainty=round(self._error_sum / max(1, self._union_sum), 4),
            expected_error_pixels=round(self._error_sum * _STRIDE**2 / 255),
            edge_density=round(self.overview.edge_density, 4),
            uncertain_windows=[crop.origin for crop in self.crops],
        )

    def _update_crops(self, strip: PredictedStrip, mask: Array, column_errors: Array) -> None:
        window_starts = np.arange(0, len(column_errors), CROP_SIZE // _STRIDE)
        window_errors = np.add.reduceat(column_errors, window_starts)
        for index in np.argsort(window_errors, kind="stable")[-_MAX_CROPS:]:
            error_sum, left = int(window_errors[index]), int(index) * CROP_SIZE
            if error_sum <= (self.crops[-1].error_sum if len(self.crops) == _MAX_CROPS else 0):
                continue
            columns, origin = slice(left, left + CROP_SIZE), WindowOrigin(left, strip.top)
            pixels, cropped_mask = strip.pixels[:, columns].copy(), mask[:, columns].copy()
            self.crops.append(UncertainCrop(error_sum, origin, pixels, cropped_mask))
            self.crops = sorted(self.crops, key=lambda crop: -crop.error_sum)[:_MAX_CROPS]
