"""The studio's training, on a real project."""

import shutil

import numpy as np
import pytest
import shapely
import torch
from msgspec import structs
from rasterio.features import shapes

from mapsam_edge.models.incremental_model import load_incremental_model, save_incremental_model
from mapsam_edge.models.precision_recall import TolerantPrecisionRecall
from mapsam_edge.project.label_store import LabelStore, create_label_store
from mapsam_edge.project.project import Feature, Project, ProjectSettings
from mapsam_edge.training import incremental
from mapsam_edge.training.events import IncrementalStatus, ValidationSource
from mapsam_edge.training.presets import Budget
from mapsam_edge.training.project_dataset import ProjectDatasetLoader
from mapsam_edge.training.pseudo_labels import TeacherType
from mapsam_edge.training.quality_gate import QualityGateError, QualityMetric
from mapsam_edge.training.split import should_hold_out_region
from mapsam_runtime.model import GeometryType
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import Window
from tests.helpers import draw_sheet, write_raster

pytestmark = pytest.mark.usefixtures("small_crops")


def load_project_dataset(project):
    return ProjectDatasetLoader(project).load_dataset(LabelStore(project).read_snapshot())


@pytest.fixture(scope="module")
def trained_project_root(tmp_path_factory, small_crops):
    """Scans, and a project with four completed regions and an incremental model."""
    root = tmp_path_factory.mktemp("incremental")
    pixels, mask = draw_sheet(160, 640)
    sheet = open_sheet(write_raster(root / "scans" / "a.tif", pixels))
    project = Project(root / "project")
    project.directory.mkdir()
    create_label_store(project)
    project.save_settings(ProjectSettings("../scans"))
    store = LabelStore(project)
    store.set_feature(Feature("blobs", GeometryType.POLYGONS))
    for left in range(0, 640, 160):
        store.add_region(sheet, Window(0, left, 160, 160), is_proposed=True)
    polygons = [shapely.geometry.shape(geojson) for geojson, _ in shapes(mask.view(np.uint8), mask)]
    store.apply_edit(store.sync_page(sheet), [], [("blobs", polygon, None) for polygon in polygons])
    for region in store.read_snapshot().regions:
        is_held_out = should_hold_out_region(region, store.read_snapshot())
        store.update_region(region, finished_for="blobs", held_back=is_held_out)
    trainer = incremental.IncrementalTrainer(project)
    list(trainer.train_rounds(load_project_dataset(project), [Budget(30), Budget(40)]))
    return root


@pytest.fixture
def project(trained_project_root, tmp_path):
    return Project(shutil.copytree(trained_project_root, tmp_path / "copy") / "project")


def update_metadata(project, **changes):
    network, metadata = load_incremental_model(project.incremental_model_path)
    metadata = structs.replace(metadata, **changes)
    save_incremental_model(project.incremental_model_path, network.state_dict(), metadata)


def train_final_model(project, steps):
    return incremental.train_final_model(project, None, lambda event: None, print, steps)


def test_incremental_trainer_saves_scores_of_held_out_region(project):
    trainer = incremental.IncrementalTrainer(project)
    actual = trainer.metadata
    assert (actual.step_count, actual.region_count, actual.validation_region_count) == (70, 3, 1)
    assert min(actual.scores["blobs"].recall, actual.scores["blobs"].precision) > 0.8
    assert trainer.has_converged(load_project_dataset(project))


def test_incremental_training_reports_status_as_labels_change(project, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda thread_count: None)
    store, label_bytes = LabelStore(project), project.labels_path.read_bytes()
    regions, progress_events = store.read_snapshot().regions, []

    def edit_labels(progress):
        progress_events.append(progress)
        if len(progress_events) == 1:
            store.remove_region(regions[0])
        elif len(progress_events) == 2:
            project.labels_path.write_bytes(b"corrupt")
        elif len(progress_events) == 3:
            project.labels_path.write_bytes(label_bytes)
            for region in regions:
                store.remove_region(region)
        else:
            raise KeyboardInterrupt

    monkeypatch.setattr(incremental, "_RETRY_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        incremental.run_incremental_training(project, edit_labels)
    assert [event.status for event in progress_events] == [
        IncrementalStatus.IDLE,
        IncrementalStatus.TRAINING,
        IncrementalStatus.INVALID_LABELS,
        IncrementalStatus.IDLE,
    ]
    assert progress_events[1].fraction > 0 and "labels.gpkg" in progress_events[2].error_message
    assert not project.incremental_model_path.exists()


@pytest.mark.parametrize(("precision", "expected"), [(0.9, []), (0.3, ["blobs"])])
def test_final_model_fine_tunes_incremental_model_and_flags_low_scores(
    project, exported_networks, precision, expected
):
    scores = {"blobs": TolerantPrecisionRecall(0.9, precision)}
    update_metadata(project, step_count=incremental.MIN_REUSED_STEPS, scores=scores)
    result = train_final_model(project, steps=3)  # A new model fails the kappa gate at 3 steps.
    assert exported_networks and result.teacher_types == ()
    assert (result.agreements, result.validation_source) == (
        scores,
        ValidationSource.INCREMENTAL_MODEL,
    )
    assert result.quality_gate.metric is QualityMetric.PRECISION_RECALL
    assert result.quality_gate.failed_features == expected


def test_final_model_ignores_undertrained_incremental_model(project, exported_networks):
    update_metadata(project, scores={"blobs": TolerantPrecisionRecall(0, 0)})
    with pytest.raises(QualityGateError):
        train_final_model(project, steps=1)
    assert not exported_networks
    result = train_final_model(project, steps=70)
    assert result.teacher_types == (TeacherType.RESNET,)
    assert result.validation_source is ValidationSource.TEMPORARY_HOLDOUT
    assert exported_networks and list(result.agreements) == ["blobs"]
