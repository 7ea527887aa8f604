"""The result of a run, and its evaluation against the labels."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NotRequired, TypedDict

from mapsam_edge.models.precision_recall import TolerantPrecisionRecall
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.events import ValidationSource
from mapsam_edge.training.plots import save_training_plot
from mapsam_edge.training.pseudo_labels import TeacherType
from mapsam_edge.training.quality_gate import QualityGateResult, QualityMetric
from mapsam_edge.training.sampling import select_stratified_tiles
from mapsam_edge.training.validation import Predictions, Validator, average_iou

_OVERFITTING_GAP = 0.15  # Training IoU minus validation IoU
_MIN_OVERFITTING_STEPS, _MIN_CONVERGENCE_STEPS = 300, 1000
_SCORE_FORMATS = {
    "iou": "IoU {:.3f}",
    "pq": "panoptic quality {:.3f}",
    "routes": "{:.0%} of routes correct",
    "length_on_labels": "length precision {:.0%}",
}


class ModelBenchmark(TypedDict):
    iou: float | None  # On the validation split of `--labelled`
    megapixels_per_second: float
    precision: NotRequired[str]  # Only of the student


class TeacherComparison(TypedDict):
    """The keys are public: `distil --json` prints them."""

    agreement: float | None  # IoU of the exported student with its teacher, on held-out patches
    teacher: ModelBenchmark
    student: ModelBenchmark


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`."""

    checkpoint: Path  # The checkpoint or the bundle
    plot: Path
    steps: int
    validation_iou: float | None  # On the samples of `validation_source`
    agreements: dict[str, TolerantPrecisionRecall]  # Public name; precision and recall by feature
    advice: str  # The change that would improve the model most
    validation_source: ValidationSource
    quality_gate: QualityGateResult
    teacher_types: tuple[TeacherType, ...] = ()  # The sources of the pseudo-labels
    skipped_sheets: list[str] = field(default_factory=list)  # One error message per sheet
    comparison: TeacherComparison | None = None  # Set by distillation


def evaluate_run(config: TrainingConfig, validator: Validator) -> TrainingResult:
    """Score the EMA weights on training tiles, save the plot and log the scores."""
    trainer, dataset, thresholds = validator.trainer, validator.dataset, validator.thresholds
    features, state, log_message = dataset.model.features, trainer.state, config.log_message
    tile_size, tile_count = dataset.model.tiles.default_size, max(16, 4 * len(features))
    tiles = select_stratified_tiles(dataset.train_samples, tile_size, tile_count)
    predictions = Predictions.from_trainer(trainer, tiles)
    counts = list(map(predictions.count_pixels, range(len(features)), thresholds))
    plot_path = config.get_sibling_path(".png")
    save_training_plot(plot_path, trainer, dataset.validation_samples or tiles, thresholds)

    kappas = {name: counts[index].kappa for index, name in enumerate(features)}
    gate = QualityGateResult(QualityMetric.KAPPA, kappas)
    iou, source = average_iou(state.feature_scores), dataset.validation_source
    training_iou = fmean(feature_counts.iou for feature_counts in counts)
    if gate.failed_features:
        advice = f"see {plot_path}, check the labels, and train for more than {state.step} steps."
    elif iou is None:
        advice = "Add labels, so that some can be held out for validation."
    elif training_iou - iou > _OVERFITTING_GAP and state.step >= _MIN_OVERFITTING_STEPS:
        advice = "The model overfits; add labels from other areas."
    elif state.step < _MIN_CONVERGENCE_STEPS:
        advice = f"Train for longer: at least {_MIN_CONVERGENCE_STEPS} steps, not {state.step}."
    else:
        advice = "To improve the model, correct the labels and label misclassified areas."

    if iou is None:
        log_message("There is no validation set and no held-out labels, so there is no score.")
    elif source is ValidationSource.TEMPORARY_HOLDOUT:
        log_message(f"Mid-run IoU on held-out labels was {iou:.3f}; training then used them too.")
    else:
        name = "held-out labels" if source is ValidationSource.HOLDOUT else "the validation set"
        log_message(f"Kept the weights of step {state.best_step}, with IoU {iou:.3f} on {name}.")
    agreements = {}
    for name, scores in zip(features, state.feature_scores, strict=False):
        texts = [_SCORE_FORMATS[metric].format(value) for metric, value in scores.items()]
        log_message(f"  {name}: {', '.join(texts) or 'not scored'}.")
        if name in state.recall_precision:
            agreements[name] = TolerantPrecisionRecall(*state.recall_precision[name])
            log_message(f"  On the validation data, {agreements[name].format_summary(name)}.")
    log_message(f"On the training labels, IoU is {training_iou:.3f}.")
    paths = config.output_path, plot_path
    return TrainingResult(*paths, state.step, iou, agreements, advice, source, gate)
