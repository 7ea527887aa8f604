"""The state of a running studio: the project, its caches and its worker processes."""

import threading
from collections.abc import Sequence
from enum import StrEnum, auto
from importlib.util import find_spec
from operator import attrgetter
from typing import TYPE_CHECKING

import shapely

from mapsam_edge.project.label_store import LabelStore, StaleEditError
from mapsam_edge.project.project import Feature, Project, resolve_path
from mapsam_edge.project.snapshot import AnnotationRegion
from mapsam_edge.web.studio.active_learning import ActiveLearningSampler, Candidate
from mapsam_edge.web.studio.editor import LabelEditor
from mapsam_edge.web.studio.line_overlay import LineOverlay
from mapsam_edge.web.studio.project_loader import infer_feature, link_results
from mapsam_edge.web.studio.sheet_index import SheetIndex
from mapsam_edge.web.studio.sheet_view import Prediction, SheetView
from mapsam_edge.web.studio.tile_cache import PyramidCache
from mapsam_edge.web.studio.worker import Worker
from mapsam_runtime.errors import InputError
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.sheets.source import Source

if TYPE_CHECKING:
    from mapsam_edge.web.studio.live_prediction import LiveModel, LiveModelLoader


class TaskName(StrEnum):
    TRAIN = auto()
    INFER = auto()
    MERGE = auto()


class PredictionSource(StrEnum):
    MODEL = auto()  # The incremental model
    RESULTS = auto()  # The saved masks


class StudioSession:
    def __init__(self, project: Project, sources: Sequence[Source] | None) -> None:
        self.project, self.store, self.line_overlay = project, LabelStore(project), LineOverlay()
        self.sheet_index, self.editor = SheetIndex(project, sources), LabelEditor(self.store)
        self.is_review = project.settings.is_review
        self.can_train = not self.is_review and find_spec("torch") is not None
        self.trainer: Worker | None = None
        self.task: Worker | None = None
        self._lock, self._proposal_lock = threading.Lock(), threading.Lock()
        self._sampler: ActiveLearningSampler | None = None
        self._model_loader: LiveModelLoader | None = None
        self._pyramid_cache, self._is_closed, self._revision = PyramidCache(), False, ""
        self.store.read_snapshot()
        link_results(project)
        if self.is_review:
            self.refresh_results()

    def start_training(self) -> None:
        if self.can_train:
            self.ensure_trainer()
            threading.Thread(target=self._create_model_loader, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._sampler:
                self._sampler.is_cancelled = True
            for worker in filter(None, (self.trainer, self.task)):
                worker.stop_process()

    def _create_model_loader(self) -> None:
        from mapsam_edge.web.studio.live_prediction import LiveModelLoader  # Imports PyTorch

        self._model_loader = LiveModelLoader(self.project.incremental_model_path)

    def load_live_model(self) -> "LiveModel | None":
        return self._model_loader.load_model() if self._model_loader else None

    def ensure_trainer(self) -> None:
        """Start the trainer unless a task is running. After a crash, wait for a label change."""
        revision = self.store.revision
        with self._lock:
            is_start_blocked = self._is_closed or (self.task and self.task.is_running)
            is_new_revision = revision != self._revision
            should_start = self.trainer is None or (is_new_revision and not self.trainer.is_running)
            if self.can_train and should_start and not is_start_blocked:
                self.trainer = Worker("trainer", f"{__package__}.trainer:run_trainer", self.project)
            self._revision = revision

    def start_task(self, task_name: TaskName, *args: object) -> None:
        with self._lock:
            if self.task and self.task.is_running:
                raise InputError(f"Task {self.task.status.task_name} is running; wait or stop it.")
            if task_name is not TaskName.MERGE and self.is_review:
                raise InputError(f"The project is review-only; run `mapsam-edge {task_name}`.")
            if task_name is not TaskName.MERGE and self.trainer:
                self.trainer.stop_process()
                self.trainer = None
            link_results(self.project)
            entry_point = f"{__package__}.tasks:run_{task_name}_task"
            self.task = Worker(task_name, entry_point, self.project, *args)

    def refresh_results(self) -> None:
        """Reread the results, and add their features to a review-only project."""
        results = self.sheet_index.get_results_status(refresh=True).completed
        feature_names = {feature.name for feature in self.project.settings.features}
        for result in results if self.is_review else []:
            if result.files.name.feature not in feature_names:
                feature_names.add(result.files.name.feature)
                self.store.set_feature(infer_feature(result))

    def open_view(self, sheet_id: str, page: int) -> SheetView:
        return SheetView(sheet_id, self.sheet_index.open_sheet(sheet_id, page), self._pyramid_cache)

    def get_feature(self, feature_name: str) -> Feature:
        for feature in self.project.settings.features:
            if feature.name == feature_name:
                return feature
        raise StaleEditError

    def list_regions(self, view: SheetView) -> list[AnnotationRegion]:
        page, snapshot = self.store.sync_page(view.sheet), self.store.read_snapshot()
        return [region for region in snapshot.regions if page and region.page.name == page.name]

    def list_completed_outlines(self, view: SheetView, feature: str) -> list[shapely.Geometry]:
        regions = self.list_regions(view)
        return [region.outline for region in regions if feature in region.completed_features]

    def get_results(self, view: SheetView) -> dict[str, CompletedResult]:
        return self.sheet_index.get_results(view.sheet_id, view.sheet.page)

    def get_prediction(
        self, view: SheetView, feature: str, source: PredictionSource
    ) -> Prediction | None:
        if source is PredictionSource.MODEL:
            model = self.load_live_model()
            return model.get_prediction(view, feature) if model else None
        if (result := self.get_results(view).get(feature)) is None:
            return None
        pyramid = view.get_mask_pyramid(result)
        return Prediction(pyramid.read_probabilities, result.record.geometry_stats)

    def get_sampler(self, region_size: int) -> ActiveLearningSampler:
        with self._lock:
            if self._sampler is None or self._sampler.region_size != region_size:
                if self._sampler:
                    self._sampler.is_cancelled = True
                self._sampler = ActiveLearningSampler(self.sheet_index.sources, region_size)
            return self._sampler

    def propose_candidate(self, region_size: int) -> Candidate:
        with self._proposal_lock:
            scan_root, snapshot = self.project.scan_root, self.store.read_snapshot()
            predictor = model.predictor if (model := self.load_live_model()) else None
            regions = [
                (resolve_path(scan_root, page.relative_path), page.page_number, outline)
                for page, outline in map(attrgetter("page", "outline"), snapshot.regions)
            ]
            return self.get_sampler(region_size).propose_candidate(regions, predictor)
