import numpy as np
import pytest
import torch

from mapsam_edge.training import self_training
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.events import Phase
from mapsam_edge.training.initialisation import initialise_thin
from mapsam_edge.training.network_trainers import MapSamTrainer, UNetTrainer
from mapsam_edge.training.pseudo_labels import TeacherType
from mapsam_runtime.sheets.factory import create_source

pytestmark = pytest.mark.usefixtures("small_crops")


def predict_red(pixels):
    return (pixels[..., :1] > 2 * pixels[..., 1:2].astype(int)) * np.uint8(255)


def predict_faint_background(pixels):
    return np.full_like(pixels[..., :1], 100)


def predict_inverted_red(pixels):
    return 255 - predict_red(pixels)


@pytest.fixture
def labeller_factory(labelled_directory, scan_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "_TEACHER_STEPS_PER_TEN_TILES", 1)

    def create_labeller(**options):
        path, sources = tmp_path / "a.mapsam", [create_source(scan_directory / "0.tif")]
        config = TrainingConfig(output_path=path, data_paths=[labelled_directory], **options)
        initial_state = initialise_thin(config)
        return self_training.SelfTrainingLabeller(config, initial_state, sources)

    return create_labeller


@pytest.mark.parametrize(
    ("unet_predict", "mapsam_predict", "expected"),
    [
        (predict_faint_background, predict_red, (TeacherType.RESNET, TeacherType.MAPSAM)),
        (predict_red, predict_inverted_red, (TeacherType.RESNET,)),
    ],
)
def test_labeller_adds_mapsam_only_if_it_improves_validation_score(
    unet_predict, mapsam_predict, expected, labeller_factory, tiny_base, monkeypatch
):
    monkeypatch.setattr(UNetTrainer, "predict", staticmethod(unet_predict))
    monkeypatch.setattr(MapSamTrainer, "predict", staticmethod(mapsam_predict))
    labeller = labeller_factory(steps=1, base_path=tiny_base)
    assert labeller.teacher_types == expected and labeller.probabilities
    for patch, probabilities in labeller.probabilities.items():
        np.testing.assert_array_equal(probabilities > 127, predict_red(patch.pixels) > 127)


def test_labeller_does_not_train_mapsam_without_base(labeller_factory):
    events = []
    labeller = labeller_factory(minutes=60, on_progress=events.append)
    assert labeller.teacher_types == (TeacherType.RESNET,)
    assert Phase.TRAINING_MAPSAM_TEACHER not in {event.phase for event in events}


def test_labeller_adds_student_predictions_only_after_min_steps(labeller_factory):
    labeller = labeller_factory(steps=1)
    state, relabel_patches = labeller.student.state, labeller.callbacks[0].function
    state.step = self_training.MIN_SELF_TRAINING_STEPS - 1
    relabel_patches()
    assert state.self_training_weights is None
    state.step += 1
    relabel_patches()
    torch.testing.assert_close(state.self_training_weights, state.ema_weights)


def test_filter_components_ignores_low_confidence_pixels():
    probabilities = np.zeros((100, 100))
    probabilities[:40, :40] = probabilities[70:90, :20] = probabilities[70:75, 70:75] = 0.9
    probabilities[:40, 40:60] = 0.3
    foreground, valid_mask = self_training.filter_components(255 * probabilities, 1.0)
    assert foreground[:40, :40].all() and foreground.sum() == 1600
    assert valid_mask[:40, :44].all() and valid_mask[70:75, 70:75].all() and valid_mask[50:60].all()
    assert not valid_mask[:40, 44:60].any() and not valid_mask[70:90, :20].any()
    assert self_training.filter_components(255 * probabilities, 0.02)[0][70:75, 70:75].all()
