"""Ranks results by their expected number of misclassified pixels."""

import numpy as np

from mapsam_runtime.results.status import CompletedResult

_OUTLIER_Z_SCORE = 2.5  # The outlier threshold for the robust z-score of sqrt(foreground fraction)
_WEIGHT_PER_Z_SCORE = 0.1
_MIN_STD = 0.01  # Of sqrt(foreground fraction), for collections with almost no variance
_BLANK_EDGE_RATIO = 0.1  # A page is blank below this ratio to the 90th percentile `edge_density`.


def rank_results(results: list[CompletedResult]) -> list[CompletedResult]:
    """Set each result's `review_priority`, and return the results in descending priority."""
    for feature in {result.files.name.feature for result in results}:
        _set_priorities([result for result in results if result.files.name.feature == feature])
    return sorted(results, key=lambda result: (-result.review_priority, result.prefix))


def _set_priorities(results: list[CompletedResult]) -> None:
    """Use the expected error count, plus an outlier's weighted difference from the median."""
    edge_densities = [result.record.review.edge_density for result in results]
    edge_p90 = np.quantile([value for value in edge_densities if value is not None] or [0], 0.9)
    blank_mask = np.array(edge_densities, float) < _BLANK_EDGE_RATIO * edge_p90  # None becomes NaN.
    sqrt_fractions = np.sqrt([result.record.foreground_fraction for result in results])
    sqrt_median = np.median(sqrt_fractions[~blank_mask])
    robust_std = 1.4826 * np.median(np.abs(sqrt_fractions[~blank_mask] - sqrt_median))
    z_scores = (sqrt_fractions - sqrt_median) / max(robust_std, _MIN_STD)

    for result, z_score, is_blank in zip(results, z_scores, blank_mask, strict=True):
        valid_pixel_count = result.record.pixel_counts.valid
        result.review_priority = result.record.review.expected_error_pixels
        if not valid_pixel_count:
            result.review_priority = result.record.input.width * result.record.input.height
            result.message = result.message or "No pixel was processed"
        elif z_score > _OUTLIER_Z_SCORE or (z_score < -_OUTLIER_Z_SCORE and not is_blank):
            weight = min(1.0, _WEIGHT_PER_Z_SCORE * (abs(z_score) - _OUTLIER_Z_SCORE))
            difference = abs(result.record.foreground_fraction - sqrt_median**2)
            result.review_priority += float(weight * difference * valid_pixel_count)
            warning = f"Far {'more' if z_score > 0 else 'less'} foreground than on other sheets"
            result.message = f"{warning}. {result.message}".strip(" .")
