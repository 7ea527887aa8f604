"""Whole runs of the thin network."""

import math
import shutil
import time
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from PIL import Image

import mapsam_edge
from mapsam_edge.inference.executors import processes
from mapsam_edge.models import pretrained
from mapsam_edge.models.incremental_model import ModelMetadata, save_incremental_model
from mapsam_edge.models.thin_bundle import load_thin_network
from mapsam_edge.training import split, trainer
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.events import Phase, ValidationSource
from mapsam_edge.training.pseudo_labels import TeacherType
from mapsam_edge.training.quality_gate import QualityGateError, QualityMetric
from mapsam_edge.training.run import run_training
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import InputError
from tests.helpers import compute_iou, draw_sheet, get_statuses, list_files, write_sheets

STEP_COUNT, SNAPSHOT_STEP = 120, 110

pytestmark = pytest.mark.usefixtures("small_crops")


@pytest.fixture(scope="module")
def config(unsplit_directory, scan_directory, tmp_path_factory):
    return TrainingConfig(
        output_path=tmp_path_factory.mktemp("thin") / "blobs.mapsam",
        data_paths=[unsplit_directory],
        sheet_paths=[scan_directory],
        steps=STEP_COUNT,
    )


@pytest.fixture(scope="module")
def events():
    return []


@pytest.fixture(scope="module")
def snapshot_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("snapshot")


@pytest.fixture(scope="module")
def result(config, events, snapshot_directory):
    """Also fills `events`, and copies the files that exist after `SNAPSHOT_STEP`."""

    def record_event(event):
        events.append(event)
        interval_seconds = 0 if event.step == SNAPSHOT_STEP else math.inf
        monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", interval_seconds)
        if event.step == SNAPSHOT_STEP + 1:
            shutil.copytree(config.output_path.parent, snapshot_directory, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as monkeypatch:
        return run_training(replace(config, on_progress=record_event))


def flatten_weights(network):
    return torch.cat([weight.flatten() for weight in network.state_dict().values()])


def load_weights(path):
    return flatten_weights(load_thin_network(Bundle.open(path)))


def test_run_writes_accurate_bundle_and_scores(result, labelled_directory):
    assert mapsam_edge.evaluate(result.checkpoint, labelled_directory)["iou"] > 0.8
    assert result.steps == STEP_COUNT and result.validation_iou > 0.4 and result.advice
    assert result.agreements["blobs"].found > result.validation_iou
    assert result.quality_gate.metric is QualityMetric.KAPPA
    assert not result.quality_gate.failed_features
    assert result.teacher_types == (TeacherType.RESNET,)
    assert len(result.skipped_sheets) == 1 and "broken.tif" in result.skipped_sheets[0]
    actual = sorted(path.name for path in result.checkpoint.parent.iterdir())
    assert actual == ["blobs.mapsam", "blobs.mapsam.labels.png", "blobs.mapsam.png"]


def test_run_reports_phases_steps_and_monotonic_progress(result, events):
    assert list(dict.fromkeys(event.phase for event in events)) == [
        Phase.READING_LABELS,
        Phase.READING_SHEETS,
        Phase.TRAINING_TEACHER,
        Phase.PSEUDO_LABELLING,
        Phase.TRAINING,
        Phase.SAVING,
    ]
    steps = [event.step for event in events if event.phase is Phase.TRAINING]
    assert steps == list(range(1, result.steps + 1))
    fractions = [event.fraction for event in events]
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0, 1)


def test_run_with_few_labels_trains_on_holdout_after_scoring(result, unsplit_directory):
    assert result.validation_source is ValidationSource.TEMPORARY_HOLDOUT
    scores = mapsam_edge.evaluate(result.checkpoint, unsplit_directory)
    assert (scores["is_test"], scores["training_images"]) == (False, 8)


def test_run_offline_falls_back_to_thin_teacher(
    config, scan_directory, exported_networks, tmp_path, monkeypatch
):
    def fail_download(*arguments):
        raise InputError("The download failed.")

    monkeypatch.setattr(pretrained, "download_weights", fail_download)
    path, sheet_paths = tmp_path / "a.mapsam", [scan_directory / "0.tif"]
    actual = run_training(replace(config, output_path=path, sheet_paths=sheet_paths, steps=80))
    assert actual.teacher_types == (TeacherType.THIN,)
    pixels, expected = draw_sheet(320, 320, 50)
    probabilities = exported_networks[0].eval()(torch.from_numpy(pixels[None]))[0, 0]
    assert compute_iou((probabilities > 0.5).numpy(), expected) > 0.7


def test_evaluate_never_reports_training_images_as_test(
    unsplit_directory, red_segmenter, tmp_path, monkeypatch
):
    monkeypatch.setattr(split, "MIN_PERMANENT_HOLDOUT_PIXELS", 0)
    actual = mapsam_edge.train(unsplit_directory, tmp_path / "a.mapsam", steps=70)
    assert actual.validation_source is ValidationSource.HOLDOUT
    segmenter = mapsam_edge.Segmenter(actual.checkpoint)
    assert mapsam_edge.evaluate(segmenter, unsplit_directory)["training_images"] == 7
    assert mapsam_edge.evaluate(segmenter, unsplit_directory, split="train")["is_test"] is False
    assert mapsam_edge.evaluate(red_segmenter, unsplit_directory)["is_test"] is None

    for name, image in zip(("images", "masks"), draw_sheet(160, 160, 50), strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "new.png")
    assert mapsam_edge.evaluate(segmenter, tmp_path)["is_test"] is True
    test_flags = []
    for index in range(8):  # A renamed copy of a training image is still recognised.
        for name in ("images", "masks"):
            shutil.copy(unsplit_directory / name / f"{index}.png", tmp_path / name / "new.png")
        test_flags.append(mapsam_edge.evaluate(segmenter, tmp_path)["is_test"])
    assert test_flags.count(False) >= 7


def test_interrupted_run_resumes_to_identical_weights(
    result, config, snapshot_directory, exported_networks
):
    path, resumed_events = snapshot_directory / config.output_path.name, []
    actual = run_training(replace(config, output_path=path, on_progress=resumed_events.append))
    assert Phase.TRAINING_TEACHER not in {event.phase for event in resumed_events}
    assert min(event.step for event in resumed_events if event.step) == SNAPSHOT_STEP + 1
    assert torch.equal(flatten_weights(exported_networks[0]), load_weights(result.checkpoint))
    assert (actual.validation_iou, actual.agreements) == (result.validation_iou, result.agreements)
    assert not list(snapshot_directory.glob("*.resume"))


def test_run_fine_tunes_bundle(
    result, labelled_directory, scan_directory, unsplit_directory, tmp_path
):
    """After only three steps, this also requires up-to-date batch normalisation statistics."""
    path, options = tmp_path / "a.mapsam", {"steps": 3, "start_from": result.checkpoint}
    actual = mapsam_edge.train(labelled_directory, path, sheets=scan_directory, **options)
    assert actual.validation_iou > 0.8
    assert actual.validation_source is ValidationSource.VALIDATION_SET
    assert actual.teacher_types == (TeacherType.INITIAL_MODEL,)
    assert not torch.equal(load_weights(path), load_weights(result.checkpoint))
    assert mapsam_edge.evaluate(path, unsplit_directory)["training_images"] == 8


@pytest.mark.usefixtures("exported_networks")
def test_run_fine_tunes_incremental_model(result, labelled_directory, tmp_path):
    bundle, path = Bundle.open(result.checkpoint), tmp_path / "model-so-far.safetensors"
    metadata = ModelMetadata(bundle.model, "", 1, STEP_COUNT, True, {})
    save_incremental_model(path, load_thin_network(bundle).state_dict(), metadata)
    options = {"output": tmp_path / "a.mapsam", "steps": 3, "start_from": path}
    assert mapsam_edge.train(labelled_directory, feature="blobs", **options).validation_iou > 0.8
    with pytest.raises(InputError, match=r"blobs.*woods.*--from"):
        mapsam_edge.train(labelled_directory, feature="woods", **options)
    path.write_bytes(b"corrupt")
    with pytest.raises(InputError, match=r"model-so-far\.safetensors.*--from"):
        mapsam_edge.train(labelled_directory, **options)


def test_run_skips_teacher_for_wide_polygons(config, tmp_path):
    phases, messages = [], []
    config = replace(config, output_path=tmp_path / "a.mapsam", downsample_factor=2, steps=1)
    config = replace(
        config, on_progress=lambda event: phases.append(event.phase), log_message=messages.append
    )
    with pytest.raises(QualityGateError):
        run_training(config)
    assert phases == [Phase.READING_LABELS, Phase.TRAINING]
    assert any("--sheets" in message for message in messages)


def test_quality_gate_blocks_untrained_models(labelled_directory, tiny_options, tmp_path):
    with pytest.raises(QualityGateError):
        mapsam_edge.train(labelled_directory, tmp_path / "a.mapsam", steps=1)
    with pytest.raises(QualityGateError):
        mapsam_edge.train(labelled_directory, tmp_path / "a.pt", minutes=1e-4, **tiny_options)
    assert {path.suffix for path in tmp_path.iterdir()} == {".png"}
    actual = mapsam_edge.train(labelled_directory, tmp_path / "a.pt", steps=1, **tiny_options)
    assert actual.checkpoint.exists() and actual.quality_gate.failed_features == ["blobs"]
    assert actual.quality_gate.describe_failure() in actual.advice


@pytest.mark.parametrize(
    ("command", "minutes", "overhead_seconds"),
    [("train", None, 16), ("train", 5, 16), ("train MapSAM", 2, 14), ("distil", None, 25)],
)
def test_run_ends_training_within_minutes(
    command, minutes, overhead_seconds, config, red_segmenter, tiny_options, tmp_path, monkeypatch
):
    total_seconds = 60 * (minutes or {"train": 3, "distil": 15}[command])
    tick_seconds, clock_seconds = overhead_seconds / 2, 0

    def advance_clock(status_message, fraction):
        nonlocal clock_seconds
        if fraction == 1:  # Scoring and saving are covered by `overhead_seconds`.
            raise KeyboardInterrupt
        clock_seconds += tick_seconds

    monkeypatch.setattr(time, "monotonic", lambda: clock_seconds)
    options, path = {"minutes": minutes, "progress": advance_clock}, tmp_path / "a.mapsam"
    with suppress(KeyboardInterrupt, QualityGateError):
        if command == "distil":
            mapsam_edge.distil(red_segmenter, config.sheet_paths, path, **options)
        elif command == "train":
            sheets = config.sheet_paths if minutes else ()
            mapsam_edge.train(config.data_paths, path, sheets=sheets, **options)
        else:
            mapsam_edge.train(config.data_paths, tmp_path / "a.pt", **options, **tiny_options)
    expected = total_seconds - overhead_seconds
    assert expected - tick_seconds <= clock_seconds <= expected + 2 * tick_seconds


def test_train_rejects_invalid_options(labelled_directory, scan_directory, red_bundle, tmp_path):
    torch.save({"weight": torch.ones(1)}, backbone_path := tmp_path / "b.pt")
    for name, options, expected in (
        ("a.pt", {"sheets": scan_directory}, "--sheets"),
        ("a.pt", {"preset": "other"}, "--preset is 'other'"),
        ("a.pt", {"batch": 0}, "--batch is 0"),
        ("a.pt", {"masked_attention": "other"}, "--masked-attention is 'other'"),
        ("a.txt", {}, r"a\.txt"),
        ("a.mapsam", {"backbone": backbone_path}, "--backbone"),
        ("a.mapsam", {"base": backbone_path}, "--base"),
        ("a.mapsam", {"rank": 0}, "--rank"),
        ("a.mapsam", {"target_embedding": False}, "--target-embedding"),
        ("a.mapsam", {"keep_samples": True}, "--samples"),
        ("a.mapsam", {"working_scale": 0.3}, r"--working-scale is 0\.3"),
        ("a.mapsam", {"minutes": 1, "steps": 1}, "--minutes and --steps"),
        ("a.mapsam", {"steps": 0}, "--steps is 0"),
        ("a.mapsam", {"seed": -1}, "--seed is -1"),
        ("a.mapsam", {"start_from": red_bundle}, r"red\.mapsam.*--from"),
        ("a.mapsam", {"sheets": scan_directory, "backbone": backbone_path}, r"b\.pt.*ResNet-18"),
    ):
        with pytest.raises(InputError, match=expected):
            mapsam_edge.train(labelled_directory, tmp_path / name, **options)


def test_thin_bundle_produces_identical_results_in_worker_processes(result, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MIN_SHEETS_PER_PROCESS", 2)
    sheets = write_sheets(tmp_path / "scans", 40, 48)
    sheets[7].write_bytes(b"II*\0")
    segmenter = mapsam_edge.Segmenter(result.checkpoint, threads=2)
    expected = mapsam_edge.infer(segmenter, sheets, tmp_path / "a")
    segmenter.predictor.backend.run = None  # Inference now works only in other processes.
    actual = mapsam_edge.infer(segmenter, sheets, tmp_path / "b", processes=True)
    assert (
        get_statuses(actual) == get_statuses(expected) == ["done"] * 7 + ["failed"] + ["done"] * 32
    )
    for actual_result, expected_result in zip(actual, expected, strict=True):
        if not expected_result.error:
            assert actual_result.mask.read_bytes() == expected_result.mask.read_bytes()
    assert list_files(tmp_path / "a") == list_files(tmp_path / "b")
