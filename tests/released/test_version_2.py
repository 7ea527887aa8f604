"""Files of format version 2, written by commit 85466fb. Never regenerate version-2.zip.

A renamed field silently takes its default, so these tests compare every stored value, twice: by key
after re-encoding the loaded object, and by attribute wherever attribute and key differ.
"""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch

import mapsam_edge
from mapsam_edge.models.checkpoint import load_checkpoint
from mapsam_edge.models.incremental_model import load_incremental_model
from mapsam_edge.models.thin_bundle import load_thin_network
from mapsam_edge.project.label_store import LabelStore
from mapsam_edge.project.project import Project
from mapsam_edge.project.review import read_review
from mapsam_edge.training.prediction import create_sheet_predictor
from mapsam_edge.training.project_dataset import ProjectDatasetLoader
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.results.failures import FailureStore
from mapsam_runtime.results.record import read_record
from mapsam_runtime.results.unfinished_runs import list_unfinished_runs
from mapsam_runtime.sheets.factory import open_sheet
from tests.helpers import get_statuses, list_files

ORIGINAL_ROOT = "/tmp/archive"

# For each class, the stored key of every attribute that has a different name.
STORED_KEYS = {
    "Checkpoint": {"geometry_stats": "forms"},
    "ControlPointFit": {"point_count": "points"},
    "Feature": {"geometry_type": "kind", "line_width": "width"},
    "Failure": {"uri": "input"},
    "FileSignature": {"sidecars": "side_cars"},
    "GeometryStats": {
        "geometry_type": "kind",
        "median_area": "size",
        "min_area": "smallest",
        "min_hole_area": "smallest_hole",
        "min_neck_width": "neck",
        "simplify_tolerance": "wall_tolerance",
    },
    "InputRecord": {
        "file_signature": "stamp",
        "page_count": "pages",
        "previous_paths": "earlier_paths",
        "is_immutable": "is_kept",
    },
    "Model": {"downsample_factor": "reduction", "geometry_stats": "forms"},
    "ModelMetadata": {
        "dataset_key": "lessons",
        "region_count": "squares",
        "step_count": "steps",
        "is_converged": "is_rested",
        "validation_region_count": "held_back",
    },
    "NetworkConfig": {"downsample_factor": "reduction"},
    "PixelCounts": {"valid": "examined", "predicted": "found"},
    "PlannedRun": {"started_at": "started", "sheet_uris": "sheets"},
    "Record": {
        "subdirectory": "folder",
        "finished_at": "finished",
        "elapsed_seconds": "seconds",
        "pixel_counts": "pixels",
        "geometry_stats": "form",
        "warnings": "notes",
        "file_hashes": "results",
        "mask_signature": "mask_stamp",
    },
    "Review": {"entries": "marks"},
    "ReviewEntry": {"status": "verdict"},
    "ReviewStatistics": {
        "expected_error_pixels": "wrong_pixels",
        "edge_density": "ink",
        "uncertain_windows": "places",
    },
    "Stage": {
        "is_compute_heavy": "heavy",
        "unchecked_outputs": "unchecked",
        "has_uint8_output": "in_levels",
    },
    "VectorOutput": {
        "geometry_count": "shapes",
        "total_size": "total",
        "size_field": "measure",
        "georeferencing_source": "placed_by",
        "postprocessing": "cleaning",
    },
}


def extract_archive(directory, is_moved=False):
    shutil.unpack_archive(Path(__file__).with_name("version-2.zip"), directory)
    recorded_root = directory / "missing" if is_moved else directory
    for path in (directory / "results").rglob("*.json"):
        path.write_text(path.read_text().replace(ORIGINAL_ROOT, recorded_root.as_posix()))
    return directory


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("version-2"))


@pytest.fixture(scope="module")
def predictions(archive):
    return dict(np.load(archive / "predictions.npz"))


def remove_header(content):
    return {key: content[key] for key in content.keys() - {"format", "format_version"}}


def read_content(path):
    return remove_header(json.loads(path.read_text()))


def assert_loaded(actual, stored_content):
    """Assert that `actual` has every value of `stored_content`, and encodes the same keys."""
    if isinstance(actual, msgspec.Struct):
        keys = STORED_KEYS.get(type(actual).__name__, {})
        attributes = {key: attribute for attribute, key in keys.items()}
        encoded_keys = dict(
            zip(actual.__struct_fields__, actual.__struct_encode_fields__, strict=True)
        )
        for key, expected in stored_content.items():
            attribute = attributes.get(key, key)
            assert encoded_keys[attribute] == key
            assert_loaded(getattr(actual, attribute), expected)
    elif isinstance(stored_content, dict):
        assert set(map(str, actual)) == set(stored_content)
        for key, value in actual.items():
            assert_loaded(value, stored_content[str(key)])
    elif isinstance(stored_content, list | tuple):
        for value, expected in zip(actual, stored_content, strict=True):
            assert_loaded(value, expected)
    elif isinstance(stored_content, torch.Tensor):
        np.testing.assert_array_equal(actual, stored_content)
    else:
        assert msgspec.to_builtins(actual) == stored_content


def test_assert_loaded_detects_renamed_field_that_takes_its_default():
    class InputRecord(msgspec.Struct):
        is_immutable: bool = False

    stored_content = {"is_kept": False}
    with pytest.raises(AssertionError):
        assert_loaded(msgspec.convert(stored_content, InputRecord), stored_content)


def test_checkpoint_loads_every_value(archive):
    stored_content = torch.load(archive / "colours.pt", weights_only=True)
    assert_loaded(load_checkpoint(archive / "colours.pt"), remove_header(stored_content))


def test_checkpoint_round_trips_every_value(archive, tmp_path):
    load_checkpoint(archive / "colours.pt").save(tmp_path / "copy.pt")
    expected = torch.load(archive / "colours.pt", weights_only=True)
    assert_loaded(torch.load(tmp_path / "copy.pt", weights_only=True), expected)


def test_bundle_loads_every_value_and_keeps_its_hash(archive):
    bundle = Bundle.open(archive / "colours.mapsam")
    for key, expected in read_content(bundle.path / "manifest.json").items():
        assert_loaded(getattr(bundle, key), expected)
    expected_weights = safetensors.torch.load_file(bundle.path / "weights.safetensors")
    assert_loaded(load_thin_network(bundle).state_dict(), expected_weights)


def test_incremental_model_loads_every_value(archive):
    path = Project(archive / "scans.studio").incremental_model_path
    stored_content = safetensors.torch.load_file(path)
    network, metadata = load_incremental_model(path)
    assert_loaded(metadata, json.loads(stored_content.pop("about").numpy().tobytes()))
    assert_loaded(network.state_dict(), stored_content)
    scores = metadata.scores["red"]
    assert (scores.recall, scores.precision) == pytest.approx((0.789, 0.959), abs=0.001)


def test_checkpoint_reproduces_stored_predictions(archive, predictions):
    segmenter = mapsam_edge.Segmenter(
        archive / "colours.pt", precision="fp32", base=archive / "base.pth"
    )
    actual = segmenter.predict(predictions["tiles"])
    np.testing.assert_allclose(actual, predictions["checkpoint"], atol=0.003)


# The thin network's outputs are rounded to uint8, so they may differ by 1/255.
UINT8_TOLERANCE = 1.01 / 255


def test_bundle_reproduces_stored_predictions(archive, predictions):
    segmenter = mapsam_edge.Segmenter(archive / "colours.mapsam", precision="fp32")
    actual = segmenter.predict(predictions["tiles"])
    np.testing.assert_allclose(actual, predictions["bundle"], atol=UINT8_TOLERANCE)


def test_incremental_model_reproduces_stored_predictions(archive, predictions):
    network, metadata = load_incremental_model(archive / "scans.studio/model-so-far.safetensors")
    actual = create_sheet_predictor(network, metadata.model).predict(predictions["tiles"])
    np.testing.assert_allclose(actual, predictions["incremental_model"], atol=UINT8_TOLERANCE)


def test_records_load_every_value(archive):
    paths = list((archive / "results").rglob("*.record.json"))
    assert len(paths) == 12
    for path in paths:
        assert_loaded(read_record(path), read_content(path))


def test_failure_records_load_every_value(archive):
    actual = sorted(FailureStore(archive / "results").read_failures(), key=attrgetter("feature"))
    stored_content = map(read_content, (archive / "results/.failures").iterdir())
    assert [failure.feature for failure in actual] == ["blue", "red"]
    assert_loaded(actual, sorted(stored_content, key=lambda content: content["feature"]))


def test_unfinished_run_loads_every_value(archive):
    ((path, planned_run),) = list_unfinished_runs(archive / "results")
    assert_loaded(planned_run, read_content(path))


def test_review_loads_every_value(archive):
    assert_loaded(read_review(archive / "results"), read_content(archive / "results/review.json"))


@pytest.mark.parametrize("project_name", ["scans.studio", "review.studio"])
def test_project_settings_load_every_value(archive, project_name):
    assert_loaded(
        Project(archive / project_name).settings,
        read_content(archive / project_name / "project.json"),
    )


def test_label_store_loads_every_value(archive):
    project = Project(archive / "scans.studio")
    store = LabelStore(project)
    snapshot = store.read_snapshot()
    with closing(sqlite3.connect(project.labels_path)) as database:
        # The queries use stored table and column names.
        descriptions = dict(database.execute("select sheet, description from sheets"))
        hashes = [row[0] for row in database.execute("select look from squares order by fid")]
        geometry_counts = {
            (sheet, feature): row_count
            for feature in ("red", "roads")
            for layer in (feature, f"{feature} (2)")
            for sheet, row_count in database.execute(
                f'select sheet, count() from "{layer}" group by 1'
            )
        }
    assert not snapshot.errors and snapshot.pages.keys() == descriptions.keys()
    for name, page in snapshot.pages.items():
        assert json.loads(page.to_row()["description"]) == json.loads(descriptions[name])
        sheet = open_sheet(project.scan_root / page.relative_path, page.page_number)
        assert (page.shape, page.georeferencing.sha256) == (
            sheet.shape,
            sheet.georeferencing.sha256,
        )
    get_fields = attrgetter(
        "page.name", "window", "completed_features", "is_validation", "is_user_selected"
    )
    assert list(map(get_fields, snapshot.regions)) == [
        ("labelled.tif", (0, 0, 128, 128), ("red", "roads"), False, True),
        ("labelled.tif", (16, 144, 96, 96), ("red", "roads"), True, False),
        ("points.tif", (0, 0, 96, 96), ("red",), False, False),
        ("pages.tif", (8, 8, 80, 80), (), False, True),
    ]
    assert [region.perceptual_hash for region in snapshot.regions] == [*hashes, None]
    for (sheet_name, feature), expected in geometry_counts.items():
        assert (
            sum(label.feature == feature for label in snapshot.geometries[sheet_name]) == expected
        )
    for region in snapshot.regions:
        (road,) = snapshot.find_region_geometries(region, snapshot.features[1])
        expected = np.add([(5, 10), (70, 40)], (region.window.left, region.window.top))
        np.testing.assert_allclose(road.geometry.coords, expected, atol=0.01)


def test_incremental_model_is_up_to_date_with_its_labels(archive):
    project = Project(archive / "scans.studio")
    _, metadata = load_incremental_model(project.incremental_model_path)
    dataset = ProjectDatasetLoader(project).load_dataset(LabelStore(project).read_snapshot())
    assert (dataset.key, dataset.model) == (metadata.dataset_key, metadata.model)
    assert (len(dataset.train_samples), len(dataset.validation_samples)) == (2, 1)


@pytest.mark.parametrize("is_moved", [False, True])
def test_infer_skips_stored_results(tmp_path, is_moved):
    root = extract_archive(tmp_path, is_moved)
    segmenter = mapsam_edge.Segmenter(root / "colours.mapsam", precision="fp32")
    expected_files, results = list_files(root / "results"), []
    for name, options in json.loads((root / "runs.json").read_text()).items():
        if "area" in options:
            options["area"] = root / options["area"]
        input_path = root / "scans" / name
        results += mapsam_edge.infer(segmenter, input_path, root / "results", **options)
    assert get_statuses(results) == ["skipped"] * 12
    if is_moved:  # The unfinished run lists only a sheet that is missing now, so it is deleted.
        expected_files = [name for name in expected_files if not name.startswith("unfinished-run")]
    assert list_files(root / "results") == expected_files


def test_report_reproduces_stored_rows(archive):
    def read_rows(path):
        with path.open(encoding="utf-8-sig", newline="") as file:
            # The message of a waiting sheet is generated, not stored.
            return [
                row | {"note": ""} if row["status"] == "waiting" else row
                for row in csv.DictReader(file)
            ]

    report = mapsam_edge.report(archive / "results")
    assert (report.done, report.failed, report.waiting, report.is_interrupted) == (12, 2, 2, True)
    assert read_rows(report.table) == read_rows(archive / "report.csv")
