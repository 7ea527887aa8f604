"""Pseudo-labels for `distil`, from an existing model, and the comparison with its student."""

import io
import math
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np
from PIL import Image

from mapsam_edge.evaluation import plots
from mapsam_edge.evaluation.pixel_metrics import compute_mean_iou, pool_pixel_counts
from mapsam_edge.inference.segmenter import Segmenter
from mapsam_edge.inputs.patches import Patch, downsample_image
from mapsam_edge.labels.sample import Sample
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.dataset import downsample_samples
from mapsam_edge.training.events import Phase, ValidationSource
from mapsam_edge.training.initialisation import InitialState
from mapsam_edge.training.pseudo_labels import PIXELS_PER_STEP, PseudoLabeller, TeacherType
from mapsam_edge.training.quality_gate import QualityGateResult, QualityMetric
from mapsam_edge.training.result import ModelBenchmark, TeacherComparison, TrainingResult
from mapsam_edge.training.split import select_validation_indices
from mapsam_edge.training.trainer import Callback
from mapsam_edge.training.validation import Predictions
from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Pixels
from mapsam_runtime.cache import get_cache_directory, read_cache, write_cache
from mapsam_runtime.errors import InputError
from mapsam_runtime.results.uncertainty import compute_mean_variance
from mapsam_runtime.sheets.source import Source
from mapsam_runtime.tiling.pipeline import predict_image

_LABELLING_FRACTION, _SCORING_FRACTION, _LABELLING_DEADLINE = 0.35, 0.05, 0.7  # Of `minutes`
_ACTIVE_LEARNING_FRACTION = 0.4  # Of the teacher's pixel budget; random patches use the rest.
_ACTIVE_LEARNING_START = 0.2  # Of the student's budget
_POOL_FACTOR, _MAX_POOL_PIXELS = 4, 200e6  # The pool is this multiple of the pixel budget.


class CachedTeacher:
    """Runs a `Segmenter`, and caches its predictions on disk between runs."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter, tile_size = segmenter, segmenter.model.tiles.default_size
        self._overlap = tile_size // 10
        stride = tile_size - self._overlap
        # The patch size (3 overlapping tiles per side) and the maximum uncropped sheet size (5).
        self.patch_sizes = 3 * stride + self._overlap, 5 * stride + self._overlap
        blank_tiles = np.full((2, tile_size, tile_size, 3), 255, np.uint8)
        segmenter.predict(blank_tiles)
        start_time = time.perf_counter()
        segmenter.predict(blank_tiles)
        self.pixels_per_second = 2 * stride**2 / (time.perf_counter() - start_time)

    def __call__(self, pixels: Pixels) -> Array:
        """The cached PNG concatenates the features horizontally."""
        directory = get_cache_directory("labels", self._segmenter.sha256)
        path = directory / f"{Patch('', '', pixels).sha256[:32]}.png"
        if cached_png := read_cache(path):
            image = np.array(Image.open(io.BytesIO(cached_png)))
            return np.dstack(np.hsplit(image, len(self._segmenter.features)))
        probabilities = predict_image(self._segmenter.predictor, pixels, overlap=self._overlap)
        image, buffer = np.hstack(list(np.moveaxis(probabilities, 2, 0))), io.BytesIO()
        Image.fromarray(image).save(buffer, "PNG", compress_level=1)
        write_cache(path, buffer.getvalue())
        return probabilities


class DistillationLabeller(PseudoLabeller):
    """Labels random patches, then those where the student is uncertain.

    The selection is kept in the student's state, so a resumed run has the same validation set.
    """

    def __init__(self, config: TrainingConfig, initial_state: InitialState, sources: list[Source]):
        super().__init__(config, initial_state, sources)
        assert config.teacher
        self.teacher = teacher = CachedTeacher(config.teacher)
        self.teacher_types = (TeacherType.BUNDLE,)
        self.callbacks = [Callback(_ACTIVE_LEARNING_START, self._label_uncertain_patches)]
        max_pixels = config.total_seconds * teacher.pixels_per_second
        step_pixels = (config.steps or 0) * PIXELS_PER_STEP
        self._pixel_budget = step_pixels or _LABELLING_FRACTION * max_pixels
        pool_pixels = min(_POOL_FACTOR * self._pixel_budget, _MAX_POOL_PIXELS)
        self.read_patches(teacher.patch_sizes, pool_pixels, min_count=2)
        self._test_samples = initial_state.dataset.validation_samples  # For both networks
        if _count_pixels(self._test_samples) > (scoring_pixels := _SCORING_FRACTION * max_pixels):
            tiles = [tile for sample in self._test_samples for tile in sample.split_tiles(416)]
            self._test_samples = tiles[:: math.ceil(_count_pixels(tiles) / scoring_pixels)]
        self._teacher_benchmark = self._benchmark_model(config.teacher, teacher.pixels_per_second)

        state = self.student.state
        if hashes := state.labelled_patch_hashes:  # A resumed run
            patches = [patch for patch in self.patches if patch.sha256 in hashes]
            patches.sort(key=lambda patch: hashes.index(patch.sha256))
            self.label_patches(patches, Phase.PSEUDO_LABELLING, lambda: False)
        else:
            self._label_random_patches()
            state.validation_groups = self._select_validation_groups(config.teacher)
        held_out_patches = filter(self._is_held_out, self.probabilities)
        self.validation_samples = list(map(self._build_soft_sample, held_out_patches))
        self.update_student()

    @property
    def progress(self) -> float:
        elapsed_fraction = min(1.0, self.config.elapsed_seconds / self.config.total_seconds)
        return self.student.progress if self.config.steps else elapsed_fraction

    def build_samples(self) -> list[Sample]:
        self.student.state.labelled_patch_hashes = [patch.sha256 for patch in self.probabilities]
        patches = [patch for patch in self.probabilities if not self._is_held_out(patch)]
        samples = list(map(self._build_soft_sample, patches))
        return downsample_samples(samples, self.student.model.downsample_factor)

    def _build_soft_sample(self, patch: Patch) -> Sample:
        label = self.probabilities[patch]
        return Sample(patch.name, patch.pixels, label, np.broadcast_to(True, label.shape))

    def _is_held_out(self, patch: Patch) -> bool:
        return not {patch.sha256, patch.sheet_uri}.isdisjoint(self.student.state.validation_groups)

    def _is_over_budget(self, reserved_pixels: float = 0) -> bool:
        """Cached patches count too, so that runs are reproducible."""
        timed_out = self.config.elapsed_seconds > _LABELLING_DEADLINE * self.config.total_seconds
        remaining_pixels = self._pixel_budget - _count_pixels(self.probabilities)
        return timed_out or remaining_pixels <= reserved_pixels

    def _label_random_patches(self) -> None:
        fits_budget = _count_pixels(self.patches) <= self._pixel_budget
        reserved_pixels = 0 if fits_budget else _ACTIVE_LEARNING_FRACTION * self._pixel_budget

        def should_stop() -> bool:
            if len(self.probabilities) < 2 or not self._is_over_budget(reserved_pixels):
                return False
            # Use `reserved_pixels` too, until two patches have foreground.
            is_positive = [array.max() > THRESHOLD_UINT8 for array in self.probabilities.values()]
            return sum(is_positive) >= 2 or self._is_over_budget()

        self.label_patches(self.patches, Phase.PSEUDO_LABELLING, should_stop)

    def _label_uncertain_patches(self) -> None:
        def measure_uncertainty(patch: Patch) -> float:
            pixels = downsample_image(patch.pixels, self.student.model.downsample_factor)
            return compute_mean_variance(self.student.predict(pixels))

        if self._is_over_budget():
            return
        with self.student.pause_schedule():
            candidates = [patch for patch in self.patches if patch not in self.probabilities]
            candidates = [patch for patch in candidates if not self._is_held_out(patch)]
            candidates.sort(key=measure_uncertainty, reverse=True)
            self.label_patches(candidates, Phase.ACTIVE_LEARNING, self._is_over_budget)
        self.update_student()

    def _select_validation_groups(self, teacher: Segmenter) -> list[str]:
        """Select whole sheets if there are at least four, or else patches."""
        sheet_counts, patch_counts = Counter[str](), Counter[str]()  # Foreground pixels
        for patch, sample in zip(self.probabilities, self.build_samples(), strict=True):
            patch_counts[patch.sha256] = int(sample.foreground.sum())
            sheet_counts[patch.sheet_uri] += patch_counts[patch.sha256]
        has_enough_sheets = len(sheet_counts) >= 4 and len(+sheet_counts) >= 2
        counts = sheet_counts if has_enough_sheets else patch_counts
        if len(+counts) < 2:
            raise InputError(
                f"{teacher.path}: the teacher predicts {teacher.model.display_name} in "
                f"{len(+counts)} of {len(counts)} patches (minimum 2); pass sheets that contain "
                "the feature, or increase --minutes."
            )
        groups, foreground_counts = list(counts), np.array(list(counts.values()))[:, None]
        return [groups[index] for index in select_validation_indices(foreground_counts, np.ones(1))]

    def evaluate_student(self) -> TrainingResult:
        model, config = self.student.model, self.config
        samples = downsample_samples(self.validation_samples, model.downsample_factor)
        predictions = Predictions.from_trainer(self.student, samples)
        pooled_counts = pool_pixel_counts(samples, predictions.probabilities_uint8)
        # If a feature covers most of a map, predicting it everywhere has a high foreground IoU.
        scores = {
            name: min(counts.iou, counts.background_iou if counts.labelled < counts.valid else 1)
            for name, counts in zip(model.features, pooled_counts, strict=True)
            if counts.labelled
        }
        gate = QualityGateResult(QualityMetric.TEACHER_IOU, scores)
        paths = config.output_path, config.get_sibling_path(".png")
        iou, step_count = compute_mean_iou(pooled_counts), self.student.state.step
        advice = "increase --minutes or add sheets." if gate.failed_features else ""
        return TrainingResult(*paths, step_count, iou, {}, advice, ValidationSource.TEACHER, gate)

    def compare_exported_student(self, result: TrainingResult) -> TeacherComparison:
        """Run the written bundle as `infer` would, and plot where it differs from the teacher."""
        student, samples = Segmenter(result.checkpoint), self.validation_samples
        predict_image(student.predictor, samples[0].pixels)  # Warm-up
        start_time = time.perf_counter()
        predictions = [predict_image(student.predictor, sample.pixels) for sample in samples]
        pixels_per_second = _count_pixels(samples) / (time.perf_counter() - start_time)
        cases, tile_size = [], self.student.model.tiles.default_size
        for sample, prediction in zip(samples, predictions, strict=True):
            cases += plots.split_tile_cases(sample, prediction, tile_size)
        worst_cases = plots.select_worst_cases(cases, 48)
        cases = plots.split_cases_by_feature(worst_cases, student.features, 12)
        legend = "Green: both.   Pink: student only.   Blue: teacher only."
        plots.save_plot(plots.plot_comparison(cases, legend), result.plot)
        benchmark = self._benchmark_model(student, pixels_per_second)
        benchmark["precision"] = student.precision
        mask_iou = compute_mean_iou(pool_pixel_counts(samples, predictions))
        return {"agreement": mask_iou, "teacher": self._teacher_benchmark, "student": benchmark}

    def _benchmark_model(self, segmenter: Segmenter, pixels_per_second: float) -> ModelBenchmark:
        samples = self._test_samples
        predictions = (predict_image(segmenter.predictor, sample.pixels) for sample in samples)
        iou = compute_mean_iou(pool_pixel_counts(samples, predictions))
        return {"iou": iou, "megapixels_per_second": pixels_per_second / 1e6}


def _count_pixels(images: Iterable[Patch | Sample]) -> int:
    return sum(image.pixels.size // 3 for image in images)
