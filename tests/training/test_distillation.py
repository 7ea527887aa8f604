import shutil
from dataclasses import replace

import numpy as np
import pytest

import mapsam_edge
from mapsam_edge.training import distillation, trainer
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.initialisation import initialise_thin
from mapsam_edge.training.quality_gate import QualityGateError
from mapsam_edge.training.run import run_training
from mapsam_runtime.backends.check import MIN_MASK_IOU
from mapsam_runtime.errors import InputError
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.tiling.pipeline import predict_image
from tests.helpers import compute_iou, draw_sheet, write_raster

pytestmark = pytest.mark.usefixtures("small_crops")


@pytest.fixture(scope="module")
def comparison(red_segmenter, scan_directory, labelled_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("student") / "fast.mapsam"
    options = {"steps": 80, "labelled": labelled_directory, "target": "tensorrt-rtx"}
    return mapsam_edge.distil(red_segmenter, scan_directory, path, **options)


def test_distil_writes_accurate_bundle(comparison, labelled_directory):
    expected_keys = ["bundle", "picture", "agreement", "teacher", "student", "unusable_sheets"]
    assert list(comparison) == expected_keys
    assert list(comparison["teacher"]) == ["iou", "megapixels_per_second"]
    assert list(comparison["student"]) == ["iou", "megapixels_per_second", "precision"]
    assert comparison["agreement"] > 0.8
    assert comparison["student"]["iou"] > 0.8 and comparison["teacher"]["iou"] > 0.8
    assert "broken.tif" in comparison["unusable_sheets"][0]
    info = mapsam_edge.info(comparison["bundle"])
    assert (info["feature"], info["ppi"], len(info["engines"])) == ("red", 300, 1)
    assert mapsam_edge.evaluate(comparison["bundle"], labelled_directory)["iou"] > 0.8


def test_student_agrees_across_backends_and_tile_seams(comparison):
    pixels = draw_sheet(500, 1500, 99)[0]
    reference = mapsam_edge.Segmenter(comparison["bundle"], precision="fp32")
    expected = predict_image(reference.predictor, pixels) > 127
    seam_mask = reference.predict(pixels[None, :, 256:1021])[0] > 0.5  # Spans a seam between tiles
    assert compute_iou(seam_mask[:, 64:-64], expected[:, 320:957, 0]) > 0.99
    for name, status in mapsam_edge.info(comparison["bundle"])["backends"].items():
        if status["works"]:
            segmenter = mapsam_edge.Segmenter(comparison["bundle"], *name.split())
            actual = predict_image(segmenter.predictor, pixels) > 127
            assert compute_iou(actual, expected) >= MIN_MASK_IOU[segmenter.precision], name


@pytest.mark.usefixtures("comparison")
def test_distil_uses_cached_labels_and_discards_failed_student(
    red_segmenter, scan_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(distillation, "predict_image", lambda *_, **__: pytest.fail("cache miss"))
    with pytest.raises(QualityGateError):
        mapsam_edge.distil(red_segmenter, scan_directory, tmp_path / "fast.mapsam", steps=1)
    assert not list(tmp_path.iterdir())


def test_distil_rejects_sheets_without_foreground(red_segmenter, tmp_path):
    for seed in range(4):
        write_raster(tmp_path / f"{seed}.tif", np.full((100, 100, 3), 200 + seed, np.uint8))
    with pytest.raises(InputError, match="0 of 4 patches"):
        mapsam_edge.distil(red_segmenter, tmp_path, tmp_path / "fast.mapsam", steps=50)


def test_distil_rejects_teacher_as_output(red_segmenter, scan_directory):
    with pytest.raises(InputError, match="-o"):
        mapsam_edge.distil(red_segmenter, scan_directory, red_segmenter.path, steps=1)


def test_distil_resumes_only_with_unchanged_labels(
    red_segmenter, scan_directory, labelled_directory, tmp_path, monkeypatch
):
    steps = []

    def interrupt_run(event):
        steps.append(event.step)
        if event.step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    label_directory = shutil.copytree(labelled_directory, tmp_path / "blobs")
    config = TrainingConfig(
        output_path=tmp_path / "a.mapsam",
        data_paths=[label_directory],
        sheet_paths=[scan_directory],
        teacher=red_segmenter,
        steps=10,
        on_progress=interrupt_run,
    )
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_training(config)
    assert list(filter(None, steps)) == [1, 2, 3, 3]
    mask_directory = label_directory / "annotation" / "train"
    shutil.copy(mask_directory / "0.png", mask_directory / "1.png")
    with pytest.raises(InputError, match=r"a\.mapsam\.resume"):
        run_training(config)


def test_labeller_uses_remaining_budget_on_uncertain_patches(red_segmenter, tmp_path):
    images = [draw_sheet(100, 100, 50 + index)[0] for index in range(30)]
    paths = [write_raster(tmp_path / f"{index}.tif", image) for index, image in enumerate(images)]
    sources = list(map(create_source, paths))
    config = TrainingConfig(output_path=tmp_path / "a.mapsam", teacher=red_segmenter, steps=10)
    initial_state = initialise_thin(config)
    student = initial_state.trainer

    def get_index(pixels):
        return next(index for index, image in enumerate(images) if np.array_equal(image, pixels))

    def get_indices(samples):
        return [get_index(sample.pixels) for sample in samples]

    labeller = distillation.DistillationLabeller(config, initial_state, sources)
    validation_indices = get_indices(labeller.validation_samples)
    random_indices = get_indices(student.pseudo_labelled_samples)
    assert validation_indices and len(set(random_indices + validation_indices)) == 6

    student.predict = lambda pixels: np.full((1, 1, 1), 4 * get_index(pixels), np.uint8)
    next(student.iterate_steps())
    labeller.callbacks[0].function()
    candidates = set(range(30)) - set(random_indices + validation_indices)
    expected = random_indices + sorted(candidates, reverse=True)[:4]
    assert get_indices(student.pseudo_labelled_samples) == expected

    resumed_labeller = distillation.DistillationLabeller(
        replace(config, seed=1), initial_state, sources
    )
    assert get_indices(resumed_labeller.validation_samples) == validation_indices
    assert get_indices(student.pseudo_labelled_samples) == expected
