"""Accumulation of one feature's metrics over samples."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mapsam_edge.evaluation.geometry_metrics import GeometryCounts, count_geometry_matches
from mapsam_edge.evaluation.pixel_metrics import PixelCounts, pool_pixel_counts
from mapsam_edge.evaluation.plots import Case, select_worst_cases, split_tile_cases
from mapsam_edge.labels.sample import Sample
from mapsam_runtime.arrays import Array
from mapsam_runtime.model import GeometryStats, GeometryType


class FeatureScorer:
    def __init__(self, feature: str, geometry_type: GeometryType, tile_size: int, tolerance: int):
        self.feature, self._tile_size, self._tolerance = feature, tile_size, tolerance
        self._geometry_type, self._geometry_counts = geometry_type, GeometryCounts()
        self.pooled_counts = PixelCounts()
        self.tile_counts: list[PixelCounts] = []
        self.worst_cases: list[Case] = []

    def add_sample(self, sample: Sample, prediction: Array, stats: GeometryStats | None) -> None:
        """Accumulate a uint8 (H, W, 1) `prediction`. `stats` is at the scale of `sample`."""
        self.pooled_counts += pool_pixel_counts([sample], [prediction], self._tolerance)[0]
        foreground, valid_mask = sample.foreground[..., 0], sample.label_valid_mask[..., 0]
        self._geometry_counts += count_geometry_matches(
            prediction[..., 0], foreground, valid_mask, self._geometry_type, stats
        )
        cases = split_tile_cases(sample, prediction, self._tile_size)
        for tile, mask in cases:
            counts = PixelCounts.from_masks(mask, tile.foreground, tile.label_valid_mask)
            self.tile_counts.append(counts)
        self.worst_cases = select_worst_cases(self.worst_cases + cases)

    @property
    def scores(self) -> dict[str, Any]:
        """The keys are public API: "shapes" means geometries, and "marked" false positives."""
        empty_tiles = [counts for counts in self.tile_counts if not counts.labelled]
        empty_counts = sum(empty_tiles, PixelCounts())
        tile_scores = [counts.scores for counts in self.tile_counts or [PixelCounts()]]
        return self.pooled_counts.scores | {
            "background_iou": self.pooled_counts.background_iou,
            "per_tile": average_scores(tile_scores),
            "tolerant": {"pixels": self._tolerance, **self.pooled_counts.tolerant_scores},
            "shapes": self._geometry_counts.scores,
            "empty_tiles": {
                "count": len(empty_tiles),
                "marked": sum(counts.predicted > 0 for counts in empty_tiles),
                "marked_share_of_pixels": empty_counts.predicted / max(1, empty_counts.valid),
            },
        }


def average_scores(score_dicts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Average, recursively, the values of the keys that all `score_dicts` have."""
    mean_scores: dict[str, Any] = {}
    for key in score_dicts[0]:
        values = [scores[key] for scores in score_dicts if key in scores]
        if len(values) < len(score_dicts):
            continue
        if isinstance(values[0], dict):
            mean_scores[key] = average_scores(values)
        else:
            mean_scores[key] = values[0] if len(set(values)) == 1 else fmean(values)
    return mean_scores
