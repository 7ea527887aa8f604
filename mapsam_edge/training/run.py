"""A whole training run: initialise, pseudo-label, fit, apply the quality gate and save."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from msgspec import structs

from mapsam_edge.inputs.discovery import find_sheets
from mapsam_edge.labels.provenance import PROVENANCE_KEY
from mapsam_edge.models import thin_bundle
from mapsam_edge.models.checkpoint import Checkpoint, cache_calibration_tiles
from mapsam_edge.models.devices import translate_out_of_memory_error
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.distillation import DistillationLabeller
from mapsam_edge.training.events import Phase, ProgressEvent
from mapsam_edge.training.initialisation import InitialState, initialise_mapsam, initialise_thin
from mapsam_edge.training.network_trainers import MapSamTrainer, UNetTrainer
from mapsam_edge.training.pseudo_labels import PseudoLabeller, TeacherType
from mapsam_edge.training.quality_gate import QualityGateError
from mapsam_edge.training.result import TrainingResult, evaluate_run
from mapsam_edge.training.sampling import build_calibration_tiles
from mapsam_edge.training.self_training import SelfTrainingLabeller
from mapsam_edge.training.trainer import copy_weights
from mapsam_edge.training.validation import Validator
from mapsam_export.bundle_writer import validate_bundle_path
from mapsam_runtime.files import ensure_writable_directory, hash_json
from mapsam_runtime.model import GeometryType

_CHECKPOINT_TILE_COUNT = 32
# Seconds for importing libraries before the run, and for scoring and saving after it:
_MAPSAM_OVERHEAD, _THIN_OVERHEAD, _DISTILLATION_OVERHEAD = 14.0, 16.0, 25.0


@translate_out_of_memory_error()
def run_training(config: TrainingConfig) -> TrainingResult:
    """Train a model and write it to `config.output_path`, resuming any interrupted run."""
    ensure_writable_directory(config.output_path.parent)
    if config.writes_bundle:
        validate_bundle_path(config.output_path)
    sheets = find_sheets(config.sheet_paths) if config.sheet_paths or config.teacher else []
    sources = [sheet.source for sheet in sheets]
    initial_state = initialise_thin(config) if config.writes_bundle else initialise_mapsam(config)
    trainer, dataset = initial_state.trainer, initial_state.dataset
    model, initial_path = dataset.model, config.initial_model_path
    geometry_types = {stats.geometry_type for stats in model.geometry_stats}
    has_wide_polygons = model.downsample_factor > 1 and geometry_types == {GeometryType.POLYGONS}
    if sources and has_wide_polygons and not (initial_path or config.teacher):
        # A briefly trained teacher misses atypical polygons, so its student would miss them too.
        config.log_message("--sheets is not used: wide areas train better without pseudo-labels.")
        sources = []
    options = config.minutes, config.steps, config.seed, repr(config.mapsam_options)
    weights = initial_state.weights_sha256, initial_path and str(initial_path.resolve())
    resume_key = hash_json([options, weights, dataset.checksum, *(sheet.uri for sheet in sources)])
    trainer.enable_resume(config.get_sibling_path(".resume"), resume_key)
    if trainer.state.step:
        config.log_message(f"Resuming from step {trainer.state.step}.")

    labeller: PseudoLabeller | None = None
    overhead_seconds = _THIN_OVERHEAD if config.writes_bundle else _MAPSAM_OVERHEAD
    min_fraction = 1 / 3  # Of `minutes`, for training; a very short run overruns `minutes`.
    if config.teacher:
        overhead_seconds, min_fraction = _DISTILLATION_OVERHEAD, 0.2
        labeller = DistillationLabeller(config, initial_state, sources)
        dataset = replace(dataset, validation_samples=[])
    elif sources:
        labeller = SelfTrainingLabeller(config, initial_state, sources)
    if config.minutes and not trainer.state.step:  # A resumed run keeps its original schedule.
        remaining_seconds = config.total_seconds - config.elapsed_seconds - overhead_seconds
        trainer.state.max_seconds = max(remaining_seconds, min_fraction * config.total_seconds)
    validator, state = Validator(trainer, dataset), trainer.state
    for _ in trainer.iterate_steps(validator.callbacks + (labeller.callbacks if labeller else [])):
        message = f"Step {state.step}, loss {fmean(state.losses[-20:]):.3f}"
        if state.validation_curve:
            message += f", validation IoU {state.validation_curve[-1][1]:.3f}"
        progress_fraction = (labeller or trainer).progress
        config.on_progress(ProgressEvent(Phase.TRAINING, progress_fraction, message, state.step))

    if isinstance(labeller, DistillationLabeller):
        result, thresholds = labeller.evaluate_student(), [0.0] * len(model.features)
    else:
        tune_thresholds = isinstance(trainer, UNetTrainer) or trainer.preset.optimises_geometry
        validator.select_best_model(tune_thresholds)
        result, thresholds = evaluate_run(config, validator), validator.thresholds
    result = _apply_quality_gate(config, result)
    config.report_progress(Phase.SAVING, 1.0)
    metadata: dict[str, Any] = {"steps": state.step, "seed": config.seed}
    metadata[PROVENANCE_KEY] = initial_state.provenance
    if config.teacher:
        metadata["teacher_sha256"] = config.teacher.sha256
    elif config.writes_bundle:
        metadata["validation_iou"] = result.validation_iou
    save_model = _save_bundle if config.writes_bundle else _save_checkpoint
    save_model(config, initial_state, thresholds, metadata)
    _delete_resume_files(config)
    if labeller:
        teacher_types, skipped_sheets = labeller.teacher_types, labeller.skipped_sheets
        result = replace(result, teacher_types=teacher_types, skipped_sheets=skipped_sheets)
    if isinstance(labeller, DistillationLabeller):
        result = replace(result, comparison=labeller.compare_exported_student(result))
    return result


def _apply_quality_gate(config: TrainingConfig, result: TrainingResult) -> TrainingResult:
    if result.quality_gate.failed_features:
        failure = f"{result.quality_gate.describe_failure()}; {result.advice}"
        # A checkpoint with a fixed number of steps may be an experiment, so it is still written.
        if config.writes_bundle or config.steps is None:
            _delete_resume_files(config)
            raise QualityGateError(f"not written, as {failure}", path=config.output_path)
        result = replace(result, advice=f"Do not use this model, as {failure}")
    if result.advice:
        config.log_message(result.advice)
    return result


def _delete_resume_files(config: TrainingConfig) -> None:
    for suffix in [".resume", *(f".{teacher_type}.resume" for teacher_type in TeacherType)]:
        config.get_sibling_path(suffix).unlink(missing_ok=True)


def _save_bundle(
    config: TrainingConfig, run: InitialState, thresholds: list[float], metadata: dict[str, Any]
) -> None:
    trainer, network, model = run.trainer, run.trainer.network, run.trainer.model
    assert isinstance(trainer, UNetTrainer) and isinstance(network, ThinUNet)
    trainer.load_weights(trainer.state.ema_weights)
    network.shift_thresholds(thresholds)
    samples = [] if config.teacher else run.dataset.train_samples
    samples = [*samples, *trainer.pseudo_labelled_samples]
    tile_size, tile_count = model.tiles.default_size, thin_bundle.SAMPLE_TILE_COUNT
    tiles = build_calibration_tiles(samples, tile_size, tile_count, model.downsample_factor)
    path, target = config.output_path.resolve(), config.engine_target
    report_status = partial(config.report_progress, Phase.SAVING, 1.0)
    thin_bundle.write_thin_bundle(network, model, metadata, path, tiles, target, report_status)


def _save_checkpoint(
    config: TrainingConfig, run: InitialState, thresholds: list[float], metadata: dict[str, Any]
) -> None:
    trainer, model, samples = run.trainer, run.dataset.model, run.dataset.train_samples
    assert isinstance(trainer, MapSamTrainer)
    network, factor = trainer.preset.network, model.downsample_factor
    tiles = build_calibration_tiles(samples, network.tile_size, _CHECKPOINT_TILE_COUNT, factor)
    Checkpoint(  # "recipe" is a stored key.
        structs.replace(network, thresholds=tuple(thresholds), downsample_factor=factor),
        copy_weights(trainer.state.ema_weights),
        model.features,
        run.weights_sha256,
        model.ppi,
        model.metres_per_pixel,
        tiles if config.keep_samples else None,
        {"preset": config.mapsam_options.preset, "recipe": repr(trainer.preset), **metadata},
        model.geometry_stats,
    ).save(config.output_path)
    if config.keep_samples:
        config.log_message(f"{config.output_path} stores {len(tiles)} tiles of your maps.")
    else:
        cache_calibration_tiles(config.output_path, tiles)
