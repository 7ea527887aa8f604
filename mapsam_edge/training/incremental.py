"""The studio's training: incremental while the user labels, then the final model."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import torch

from mapsam_edge.common.progress import MessageCallback
from mapsam_edge.models import incremental_model
from mapsam_edge.models.devices import select_device
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.project.label_store import LabelStore
from mapsam_edge.project.project import Project
from mapsam_edge.training import events
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.dataset import TrainingDataset
from mapsam_edge.training.events import IncrementalProgress, IncrementalStatus
from mapsam_edge.training.network_trainers import UNetTrainer
from mapsam_edge.training.prediction import get_default_thresholds
from mapsam_edge.training.presets import THIN_LEARNING_RATE, Budget
from mapsam_edge.training.project_dataset import ProjectDatasetLoader
from mapsam_edge.training.quality_gate import QualityGateResult, QualityMetric
from mapsam_edge.training.result import TrainingResult
from mapsam_edge.training.run import run_training
from mapsam_edge.training.validation import Predictions
from mapsam_runtime.errors import MapSamError

MIN_REUSED_STEPS = 1200  # With fewer steps, the incremental model is worse than a new one.
# Short rounds come first: each ends at a low learning rate, which gives usable weights early.
_INITIAL_BUDGET, _UPDATE_BUDGET = Budget(200, 12), Budget(120, 5)
_TUNING_BUDGETS = Budget(150), Budget(250), Budget(400), Budget(400)
_POLL_SECONDS, _RETRY_SECONDS = 0.25, 2.0


class IncrementalTrainer:
    def __init__(self, project: Project, seed: int = 0) -> None:
        self._path, self._seed = project.incremental_model_path, seed
        saved_model = incremental_model.load_incremental_model(self._path)
        self._network = saved_model[0] if saved_model else None
        self.metadata = saved_model[1] if saved_model else None

    def train_rounds(
        self, dataset: TrainingDataset, budgets: Sequence[Budget] = ()
    ) -> Iterator[float]:
        """Yield the completed fraction after each step, and save the model after each round."""
        model, metadata, network = dataset.model, self.metadata, self._network
        if network and metadata and metadata.model.features == model.features:
            step_count = metadata.step_count
        else:
            torch.manual_seed(self._seed)
            network, step_count = ThinUNet(len(model.features)), 0
        budgets = budgets or (_UPDATE_BUDGET if step_count else _INITIAL_BUDGET, *_TUNING_BUDGETS)
        for index, budget in enumerate(budgets):
            learning_rate = THIN_LEARNING_RATE / 2 if step_count else THIN_LEARNING_RATE
            samples, seed = dataset.train_samples, self._seed + step_count
            trainer = UNetTrainer(network, model, samples, budget, seed, learning_rate)
            for _ in trainer.iterate_steps():
                yield (index + trainer.progress) / len(budgets)
            step_count += (state := trainer.state).step
            predictions = Predictions.from_trainer(trainer, dataset.validation_samples)
            self._network = network
            self.metadata = incremental_model.ModelMetadata(
                model,
                dataset.key,
                region_count=len(dataset.train_samples),
                step_count=step_count,
                is_converged=index + 1 == len(budgets),
                scores=predictions.compute_precision_recall(get_default_thresholds(model)),
                validation_region_count=len(dataset.validation_samples),
            )
            incremental_model.save_incremental_model(self._path, state.ema_weights, self.metadata)

    def has_converged(self, dataset: TrainingDataset) -> bool:
        metadata = self.metadata
        return bool(metadata and metadata.dataset_key == dataset.key and metadata.is_converged)

    def delete_model(self) -> None:
        self._network = self.metadata = None
        self._path.unlink(missing_ok=True)


def run_incremental_training(
    project: Project, on_progress: Callable[[IncrementalProgress], None]
) -> NoReturn:
    """Poll the project's labels, and train whenever the completed regions change."""
    torch.set_num_threads(max(1, (os.cpu_count() or 1) - 1))  # One core stays free for the server.
    torch.optim.AdamW([torch.zeros(1)])  # The first optimiser triggers slow imports.
    store, loader = LabelStore(project), ProjectDatasetLoader(project)
    trainer, revision, dataset_key = IncrementalTrainer(project), None, None
    step_iter: Iterator[float] = iter(())
    while True:
        try:
            if (current_revision := store.revision) != revision:
                revision, snapshot = current_revision, store.read_snapshot()
                if (dataset := loader.load_dataset(snapshot)) is None:
                    trainer.delete_model()
                    dataset_key, step_iter = None, iter(())
                elif dataset.key != dataset_key:
                    dataset_key, has_converged = dataset.key, trainer.has_converged(dataset)
                    step_iter = iter(()) if has_converged else trainer.train_rounds(dataset)
                loader.prefetch_regions(snapshot)
            progress, deadline = None, time.monotonic() + _POLL_SECONDS
            while time.monotonic() < deadline and (progress := next(step_iter, None)) is not None:
                pass
        except MapSamError as error:
            revision, dataset_key, step_iter = None, None, iter(())
            on_progress(IncrementalProgress(IncrementalStatus.INVALID_LABELS, 0, str(error)))
            time.sleep(_RETRY_SECONDS)
            continue
        status = IncrementalStatus.IDLE if progress is None else IncrementalStatus.TRAINING
        on_progress(IncrementalProgress(status, progress or 0))
        if status is IncrementalStatus.IDLE:
            time.sleep(_POLL_SECONDS)


def train_final_model(
    project: Project,
    minutes: float | None,
    on_progress: Callable[[events.ProgressEvent], None],
    log_message: MessageCallback,
    steps: int | None = None,
) -> TrainingResult:
    """Fine-tune the incremental model, or train a new one. The result's gate is only a warning."""
    for resume_path in project.directory.glob(f"{project.model_path.name}*.resume"):
        resume_path.unlink()  # The labels may have changed since the interrupted run.
    features = tuple(feature.name for feature in project.settings.features)
    metadata = IncrementalTrainer(project).metadata
    if metadata and (metadata.step_count < MIN_REUSED_STEPS or metadata.model.features != features):
        metadata = None
    config = TrainingConfig(
        output_path=project.model_path,
        data_paths=[project.directory],
        sheet_paths=() if metadata else [project.scans_uri],
        features=features if metadata else (),  # In the order of the network's outputs
        initial_model_path=project.incremental_model_path if metadata else None,
        minutes=minutes,
        steps=steps,
        device=select_device("auto", log_message),
        on_progress=on_progress,
        log_message=log_message,
    )
    result = run_training(config)
    if metadata:
        source = events.ValidationSource.INCREMENTAL_MODEL
        result = replace(result, agreements=metadata.scores, validation_source=source)
    scores = {name: min(score.recall, score.precision) for name, score in result.agreements.items()}
    return replace(result, quality_gate=QualityGateResult(QualityMetric.PRECISION_RECALL, scores))
