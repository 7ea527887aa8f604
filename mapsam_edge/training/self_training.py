"""Pseudo-labels for `train --sheets`: from teachers trained on the labels, and the student."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from mapsam_edge.inputs.patches import downsample_image
from mapsam_edge.labels.sample import Sample
from mapsam_edge.models import checkpoint, pretrained, resnet_unet
from mapsam_edge.models.cell_network import CellNetwork
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.models.weights import find_weight_mismatch, read_tensor_file
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.events import Phase
from mapsam_edge.training.initialisation import InitialState
from mapsam_edge.training.network_trainers import MapSamTrainer, UNetTrainer
from mapsam_edge.training.prediction import get_default_thresholds
from mapsam_edge.training.presets import PRESETS, THIN_LEARNING_RATE, Budget
from mapsam_edge.training.pseudo_labels import PIXELS_PER_STEP, PseudoLabeller, Teacher, TeacherType
from mapsam_edge.training.sampling import count_valid_pixels, select_validation_regions
from mapsam_edge.training.trainer import Callback, Trainer, copy_weights
from mapsam_edge.training.validation import Predictions, compute_selection_score
from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Mask, Pixels
from mapsam_runtime.errors import InputError
from mapsam_runtime.sheets.source import Source

BACKBONE_NAME = "timm/resnet18.a1_in1k"
MIN_SELF_TRAINING_STEPS = 300  # Before this step, student predictions degrade the pseudo-labels.
_RELABEL_FRACTIONS = 0.3, 0.55, 0.8  # Of the student's budget
_TEACHER_FRACTION, _MAPSAM_FRACTION, _LABELLING_FRACTION = 0.22, 0.2, 0.12  # Of `minutes`, at most
_RESNET_LEARNING_RATE = 2e-3
_TEACHER_STEPS_PER_TEN_TILES = 300  # With more steps, the teacher overfits.
_MAPSAM_STEPS = 600
_PATCH_SIZE, _MAX_WHOLE_SHEET_SIZE = 640, 1120
_PIXELS_PER_SECOND = 300_000  # The teacher's budget in a run with `minutes`
_MAX_PATCH_BYTES = 1.2e9
# Component areas in pixels: components between the two limits are ignored.
_MIN_FOREGROUND_AREA, _MAX_NOISE_AREA = 600, 150
_BACKGROUND_MARGIN = 4  # Pixels around a foreground component that count as background
_MAX_BACKGROUND_PROBABILITY = 0.2


class SelfTrainingLabeller(PseudoLabeller):
    """Averages teacher and student predictions: the student alone reinforces its own errors."""

    def __init__(self, config: TrainingConfig, initial_state: InitialState, sources: list[Source]):
        super().__init__(config, initial_state, sources)
        self._dataset = dataset = initial_state.dataset
        samples, feature_count = dataset.train_samples, len(dataset.model.features)
        self._area_scales = [_compute_area_scale(samples, index) for index in range(feature_count)]
        downsample_factor, total_seconds = dataset.model.downsample_factor, config.total_seconds
        max_pixels = (config.steps or 0) * PIXELS_PER_STEP or total_seconds * _PIXELS_PER_SECOND
        max_pixels *= downsample_factor**2
        max_pixels = min(max_pixels, _MAX_PATCH_BYTES / (3 + 3 * feature_count))
        patch_sizes = _PATCH_SIZE * downsample_factor, _MAX_WHOLE_SHEET_SIZE * downsample_factor
        self.read_patches(patch_sizes, max_pixels, 1)
        for error_message in self.skipped_sheets:
            config.log_message(f"Skipped {error_message}")
        for patch in self.patches:
            patch.pixels = downsample_image(patch.pixels, downsample_factor)

        if network := initial_state.initial_network:  # Its training labels are not in `dataset`.
            trainer = UNetTrainer(network, dataset.model, [], Budget(), config.seed)
            self.teacher_types = (TeacherType.INITIAL_MODEL,)
        else:
            trainer = self._train_unet_teacher()
        self.teacher = partial(predict_with_flips, trainer.predict, 3)
        if config.base_path:
            self._try_mapsam_teacher()
        deadline = time.monotonic() + _LABELLING_FRACTION * total_seconds
        self.label_patches(
            self.patches,
            Phase.PSEUDO_LABELLING,
            lambda: bool(self.probabilities) and time.monotonic() > deadline,
        )
        self.patches = list(self.probabilities)  # Frees the patches not labelled by `deadline`.
        self.update_student()
        self.callbacks = [Callback(start, self._relabel_patches) for start in _RELABEL_FRACTIONS]

    @property
    def progress(self) -> float:
        return _TEACHER_FRACTION + (1 - _TEACHER_FRACTION) * self.student.progress

    def build_samples(self) -> list[Sample]:
        student_weights, samples = self.student.state.self_training_weights, []
        with self.student.swap_weights(student_weights or {}):
            for patch, probabilities in self.probabilities.items():
                if student_weights:
                    student_prediction = predict_with_flips(self.student.predict, 2, patch.pixels)
                    probabilities = average_probabilities(probabilities, student_prediction)
                masks = map(filter_components, np.moveaxis(probabilities, 2, 0), self._area_scales)
                label, valid_mask = map(np.dstack, zip(*masks, strict=True))
                samples.append(Sample(patch.name, patch.pixels, label * np.uint8(255), valid_mask))
        return [sample for sample in samples if sample.label_valid_mask.any()]

    def _relabel_patches(self) -> None:
        if (state := self.student.state).step >= MIN_SELF_TRAINING_STEPS:
            state.self_training_weights = copy_weights(state.ema_weights)  # Saved for resuming
            self.update_student()

    def _train_unet_teacher(self) -> UNetTrainer:
        config, model, samples = self.config, self._dataset.model, self._dataset.train_samples
        try:
            network = _create_resnet(config.backbone_path, len(model.features))
            teacher_type, learning_rate = TeacherType.RESNET, _RESNET_LEARNING_RATE
        except InputError as error:
            if config.backbone_path:
                raise
            config.log_message(f"The teacher is a thin network, which may reduce accuracy. {error}")
            network = ThinUNet(len(model.features))
            teacher_type, learning_rate = TeacherType.THIN, THIN_LEARNING_RATE
        area_ratio = max(1.0, count_valid_pixels(samples) / (10 * 224**2))
        max_steps = round(_TEACHER_STEPS_PER_TEN_TILES * math.sqrt(area_ratio))
        budget = self._build_teacher_budget(max_steps, _TEACHER_FRACTION)
        network.to(config.device)
        trainer = UNetTrainer(network, model, samples, budget, config.seed, learning_rate)
        self._fit_teacher(trainer, teacher_type, Phase.TRAINING_TEACHER)
        self.teacher_types = (teacher_type,)
        return trainer

    def _try_mapsam_teacher(self) -> None:
        """Train MapSAM, and ensemble it with `teacher` if the validation score improves."""
        config, model, samples = self.config, self._dataset.model, self._dataset.train_samples
        if not (regions := select_validation_regions(self._dataset.validation_samples)):
            config.log_message("--base is not used: there are no validation labels to score it on.")
            return
        base = pretrained.load_base(config.base_path)
        preset = PRESETS["default"].adapt_to_model(model)
        torch.manual_seed(config.seed)
        network = checkpoint.build_network(preset.network, base).to(config.device)
        budget = self._build_teacher_budget(_MAPSAM_STEPS, _MAPSAM_FRACTION)
        trainer = MapSamTrainer(network, model, samples, budget, config.seed, preset)
        self._fit_teacher(trainer, TeacherType.MAPSAM, Phase.TRAINING_MAPSAM_TEACHER)
        unet_teacher, thresholds = self.teacher, get_default_thresholds(model)

        def predict_ensemble(pixels: Pixels) -> Array:
            return average_probabilities(unet_teacher(pixels), trainer.predict(pixels))

        def score_teacher(teacher: Teacher) -> float:
            predictions = Predictions(model, regions, [teacher(crop.pixels) for crop in regions])
            return compute_selection_score(predictions.score_features(thresholds))

        if score_teacher(predict_ensemble) > score_teacher(unet_teacher):
            config.log_message("MapSAM is a second teacher: it improves the validation score.")
            self.teacher = predict_ensemble
            self.teacher_types += (TeacherType.MAPSAM,)
        else:
            config.log_message("MapSAM is not used: it does not improve the validation score.")

    def _build_teacher_budget(self, max_steps: int, time_fraction: float) -> Budget:
        max_steps = min(max_steps, self.config.steps or max_steps)
        return Budget(max_steps, time_fraction * self.config.total_seconds)

    def _fit_teacher(self, trainer: Trainer, teacher_type: TeacherType, phase: Phase) -> None:
        resume_path = self.config.get_sibling_path(f".{teacher_type}.resume")
        trainer.enable_resume(resume_path, self.student.resume_key)
        for _ in trainer.iterate_steps():
            self.config.report_progress(phase, _TEACHER_FRACTION * trainer.progress)
        trainer.save_state()
        trainer.load_weights(trainer.state.ema_weights)


def _create_resnet(backbone_path: Path | None, feature_count: int) -> CellNetwork:
    path = backbone_path or pretrained.download_weights(BACKBONE_NAME, "--backbone")
    weights = read_tensor_file(path, "ResNet-18 model")
    if mismatch := find_weight_mismatch(weights, resnet_unet.build_backbone_template()):
        raise InputError(f"{path}: this is not ResNet-18, as {mismatch}; use {BACKBONE_NAME}.")
    return resnet_unet.ResNetUNet(weights, feature_count)


def predict_with_flips(predict: Teacher, view_count: int, pixels: Pixels) -> Array:
    """Test-time augmentation: average over the original and up to two flipped views."""
    views = [np.flip(predict(np.flip(pixels, axes)), axes) for axes in ((), 0, 1)[:view_count]]
    return average_probabilities(*views)


def average_probabilities(*predictions: Array) -> Array:
    total = sum((array.astype(np.uint16) for array in predictions), len(predictions) // 2)
    return np.asarray(total // len(predictions), np.uint8)


def _compute_area_scale(samples: Sequence[Sample], feature_index: int) -> float:
    """Scale the area limits to the labelled components, so that small symbols are not noise."""
    masks = [sample.foreground[..., feature_index] for sample in samples]
    areas = np.concatenate([_label_components(mask)[1][1:] for mask in masks])
    median_area = np.median(np.repeat(areas, np.minimum(areas, _MIN_FOREGROUND_AREA)))
    return min(1.0, float(median_area) / 2 / _MIN_FOREGROUND_AREA)


def filter_components(probabilities_uint8: Array, area_scale: float) -> tuple[Mask, Mask]:
    """Return foreground and valid masks. Low-confidence pixels are invalid, as are components
    with an area between `_MAX_NOISE_AREA` and `_MIN_FOREGROUND_AREA` (times `area_scale`)."""
    predicted_mask = probabilities_uint8 > THRESHOLD_UINT8
    component_ids, areas = _label_components(predicted_mask)
    pixel_areas = areas[component_ids[predicted_mask]]
    foreground, noise = np.zeros_like(predicted_mask), np.zeros_like(predicted_mask)
    foreground[predicted_mask] = pixel_areas > _MIN_FOREGROUND_AREA * area_scale
    noise[predicted_mask] = pixel_areas < _MAX_NOISE_AREA * area_scale
    dilated_mask = ndimage.maximum_filter(foreground, 2 * _BACKGROUND_MARGIN + 1)
    background = probabilities_uint8 < 255 * _MAX_BACKGROUND_PROBABILITY
    return foreground, dilated_mask | noise | background


def _label_components(mask: Mask) -> tuple[Array, Array]:
    """Return each pixel's component ID (0 for background), and the area of each component."""
    component_ids, _ = ndimage.label(mask, np.ones((3, 3)))
    return component_ids, np.bincount(component_ids[mask], minlength=1)
