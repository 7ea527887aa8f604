"""Validation by pixel and geometry scores, and the selection of weights and thresholds."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from mapsam_edge.evaluation.geometry_metrics import GeometryCounts, count_geometry_matches
from mapsam_edge.evaluation.pixel_metrics import PixelCounts, pool_pixel_counts
from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.precision_recall import TolerantPrecisionRecall
from mapsam_edge.training.dataset import TrainingDataset
from mapsam_edge.training.prediction import get_default_thresholds
from mapsam_edge.training.sampling import select_validation_regions
from mapsam_edge.training.trainer import Callback, Scores, Trainer, copy_weights
from mapsam_runtime.arrays import Array, to_probabilities_uint8
from mapsam_runtime.model import Model

_THRESHOLD_OFFSETS = -0.6, 0.5, 1.0  # Logits, added to the default threshold
_MIN_THRESHOLD_GAIN = 0.005  # Of the selection score, over the default threshold
_TOLERANCE_PIXELS = 3
# Fractions of the budget:
_VALIDATION_FRACTIONS, _TEMPORARY_HOLDOUT_END = (0.5, 0.7, 0.85), 0.5
_INITIAL_RESERVED_FRACTION = 0.06  # For the final validation, until a validation has been timed


type PrecisionRecallByFeature = dict[str, TolerantPrecisionRecall]


@dataclass(frozen=True)
class Predictions:
    """Predictions for labelled samples, at the working scale. Thresholds are in logits."""

    model: Model
    samples: Sequence[Sample]
    probabilities_uint8: Sequence[Array]

    @classmethod
    def from_trainer(cls, trainer: Trainer, samples: Sequence[Sample]) -> Self:
        """Predict with the EMA weights."""
        with trainer.swap_weights(trainer.state.ema_weights):
            probabilities = [trainer.predict(sample.pixels) for sample in samples]
        return cls(trainer.model, samples, probabilities)

    def shift_feature(self, index: int, threshold: float) -> list[Array]:
        """Subtract `threshold` from one feature's logits; return uint8 (H, W, 1) probabilities."""
        values = np.linspace(0, 1, 256)
        lookup_table = to_probabilities_uint8(values / (values + (1 - values) * np.exp(threshold)))
        return [lookup_table.take(array[..., [index]]) for array in self.probabilities_uint8]

    def count_pixels(self, feature_index: int, threshold: float, tolerance: int = 0) -> PixelCounts:
        samples = [sample.select_feature(feature_index) for sample in self.samples]
        counts = pool_pixel_counts(samples, self.shift_feature(feature_index, threshold), tolerance)
        return counts[0] if counts else PixelCounts()

    def compute_precision_recall(self, thresholds: Sequence[float]) -> PrecisionRecallByFeature:
        """Score each feature that has foreground in the samples."""
        scores_by_feature = {}
        for index, name in enumerate(self.model.features):
            if (counts := self.count_pixels(index, thresholds[index], _TOLERANCE_PIXELS)).labelled:
                recall, precision = (counts.tolerant_scores[key] for key in ("recall", "precision"))
                scores_by_feature[name] = TolerantPrecisionRecall(recall, precision)
        return scores_by_feature

    def score_feature(self, index: int, threshold: float) -> Scores:
        pixel_counts, matches = self.count_pixels(index, threshold), GeometryCounts()
        if not pixel_counts.labelled:
            return {}
        stats = self.model.geometry_stats[index].scale_by(1 / self.model.downsample_factor)
        for sample, array in zip(self.samples, self.shift_feature(index, threshold), strict=True):
            masks = sample.foreground[..., index], sample.label_valid_mask[..., index]
            matches += count_geometry_matches(array[..., 0], *masks, stats.geometry_type, stats)
        return {"iou": pixel_counts.iou, **matches.scores}

    def score_features(self, thresholds: Sequence[float]) -> list[Scores]:
        return [self.score_feature(index, threshold) for index, threshold in enumerate(thresholds)]

    def tune_threshold(self, index: int, default_threshold: float) -> float:
        scores = {
            threshold: compute_selection_score([self.score_feature(index, threshold)])
            for threshold in (default_threshold + offset for offset in (0.0, *_THRESHOLD_OFFSETS))
        }
        scores[default_threshold] += _MIN_THRESHOLD_GAIN
        return max(scores, key=scores.__getitem__)


def compute_selection_score(feature_scores: Sequence[Scores]) -> float:
    """Average IoU and the mean geometry score, with equal weights, over the features."""
    selection_scores = []
    for scores in filter(None, feature_scores):
        geometry_scores = [value for name, value in scores.items() if name != "iou"]
        selection_scores.append((scores["iou"] + fmean(geometry_scores or [scores["iou"]])) / 2)
    return fmean(selection_scores or [0])


def average_iou(feature_scores: Sequence[Scores]) -> float | None:
    ious = [scores["iou"] for scores in feature_scores if scores]
    return fmean(ious) if ious else None


class Validator:
    """Provides the `callbacks` that score `trainer` on the validation samples of `dataset`."""

    def __init__(self, trainer: Trainer, dataset: TrainingDataset) -> None:
        self.trainer, self.dataset = trainer, dataset
        self.thresholds = get_default_thresholds(dataset.model)
        self.callbacks: list[Callback] = []
        self._regions = select_validation_regions(dataset.validation_samples)
        if dataset.full_dataset:
            self.callbacks.append(Callback(_TEMPORARY_HOLDOUT_END, self._merge_holdout))
            if trainer.state.feature_scores:  # A resumed run that has merged the holdout already
                trainer.set_labelled_samples(dataset.full_dataset.train_samples)
        elif self._regions:
            for fraction in _VALIDATION_FRACTIONS:
                self.callbacks.append(Callback(fraction, self._validate_weights))
            trainer.reserved_seconds = _INITIAL_RESERVED_FRACTION * (trainer.state.max_seconds or 0)

    def select_best_model(self, tune_thresholds: bool) -> None:
        """Set the EMA weights to the best validated weights, and update thresholds and scores."""
        state = self.trainer.state
        has_validation = self._regions and not self.dataset.full_dataset
        if has_validation:
            self._validate_weights()
            state.ema_weights = state.best_weights or state.ema_weights
        if not tune_thresholds:
            self.thresholds = [0.0] * len(self.thresholds)
        if has_validation:
            predictions = Predictions.from_trainer(self.trainer, self._regions)
            for index, threshold in enumerate(self.thresholds if tune_thresholds else ()):
                self.thresholds[index] = predictions.tune_threshold(index, threshold)
            self._record_scores(predictions)

    def _validate_weights(self) -> None:
        state, start_time = self.trainer.state, time.monotonic()
        predictions = Predictions.from_trainer(self.trainer, self._regions)
        scores = predictions.score_features(self.thresholds)
        state.validation_curve.append((state.step, average_iou(scores) or 0.0))
        if (selection_score := compute_selection_score(scores)) >= state.best_score:
            state.best_score, state.best_step = selection_score, state.step
            state.best_weights = copy_weights(state.ema_weights)
        # The end of the run repeats this validation, and tunes the thresholds.
        self.trainer.reserved_seconds = 4 * (time.monotonic() - start_time)

    def _merge_holdout(self) -> None:
        self._record_scores(Predictions.from_trainer(self.trainer, self._regions))
        self.trainer.set_labelled_samples((self.dataset.full_dataset or self.dataset).train_samples)

    def _record_scores(self, predictions: Predictions) -> None:
        self.trainer.state.feature_scores = predictions.score_features(self.thresholds)
        for name, score in predictions.compute_precision_recall(self.thresholds).items():
            self.trainer.state.recall_precision[name] = score.recall, score.precision
