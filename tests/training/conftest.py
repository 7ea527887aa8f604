import pytest
from PIL import Image

from mapsam_edge.models import thin_bundle
from mapsam_edge.training import network_trainers, self_training
from tests.helpers import draw_sheet


@pytest.fixture(scope="module")
def small_crops():
    """Makes U-Net runs about three times faster, and starts self-training at step 90."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(network_trainers, "CROP_SIZE", 96)
        monkeypatch.setattr(self_training, "MIN_SELF_TRAINING_STEPS", 90)
        monkeypatch.setattr(self_training, "_TEACHER_STEPS_PER_TEN_TILES", 80)
        yield


@pytest.fixture
def exported_networks(monkeypatch):
    """Replaces the slow ONNX export, and collects the networks that it would have written."""
    networks = []
    monkeypatch.setattr(
        thin_bundle, "write_thin_bundle", lambda network, *_: networks.append(network)
    )
    return networks


@pytest.fixture(scope="session")
def unsplit_directory(tmp_path_factory):
    """Eight labelled images in the README's layout, with no validation split."""
    directory = tmp_path_factory.mktemp("unsplit") / "blobs"
    for seed in range(8):
        for name, image in zip(("images", "masks"), draw_sheet(160, 160, seed), strict=True):
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / name / f"{seed}.png")
    return directory
