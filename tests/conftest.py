import os
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from PIL import Image

import mapsam_edge
from tests.helpers import (
    DATA_DIRECTORY,
    REPOSITORY_ROOT,
    draw_sheet,
    draw_two_feature_sheet,
    export_fake_bundle,
    write_raster,
)

pytest_plugins = ["tests.skip_policy"]

settings.register_profile(
    "deterministic",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("deterministic")


def pytest_addoption(parser):
    help_text = "Run the conformance tests on all reference tiles and test sheets."
    parser.addoption("--full-conformance", action="store_true", help=help_text)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full_conformance"):
        items[:] = [item for item in items if not item.get_closest_marker("full_conformance")]
    # The slowest modules start first, so that the workers finish at about the same time.
    items.sort(
        key=lambda item: (
            item.path.name != "test_conformance.py",
            item.path.parent.name not in ("training", "studio"),
        )
    )


@pytest.fixture(scope="session")
def is_full_conformance(pytestconfig):
    return pytestconfig.getoption("full_conformance")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all workers of a run share; MAPSAM_EDGE_FIXTURES makes it persistent."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    fixture_directory = Path(os.environ.get("MAPSAM_EDGE_FIXTURES") or base_directory / "fixtures")
    fixture_directory.mkdir(parents=True, exist_ok=True)
    return fixture_directory


@pytest.fixture(scope="session")
def build_once(shared_directory):
    """A function that calls `write_fixture(path)` in one worker only, and returns `path`."""

    def build_fixture(filename, write_fixture):
        path = shared_directory / f"{filename}.d" / filename
        completion_marker = path.parent.with_suffix(".complete")
        with FileLock(path.parent.with_suffix(".lock")):
            if not completion_marker.exists():
                path.parent.mkdir(exist_ok=True)
                write_fixture(path)
                completion_marker.touch()
        return path

    return build_fixture


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(shared_directory):
    os.environ["MAPSAM_EDGE_CACHE"] = str(shared_directory / "cache")


@pytest.fixture(scope="session")
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"the reference data is not at {DATA_DIRECTORY}; set MAPSAM_EDGE_DATA")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def reference_outputs(data_directory):
    return dict(np.load(data_directory / "reference" / "roads-outputs.npz"))


@pytest.fixture(scope="session")
def red_bundle(build_once):
    return build_once(
        "red.mapsam", lambda path: export_fake_bundle(path, ppi=300, metres_per_pixel=2)
    )


@pytest.fixture(scope="session")
def blue_bundle(build_once):
    return build_once("blue.mapsam", lambda path: export_fake_bundle(path, "blue", 2, tile=96))


@pytest.fixture(scope="session")
def red_segmenter(red_bundle):
    return mapsam_edge.Segmenter(red_bundle, precision="fp32")


@pytest.fixture(scope="session")
def tiny_base(build_once):
    """A SAM of twelve narrow blocks with seeded weights, in Meta's checkpoint format."""

    def write_base(path):
        import torch

        from mapsam_edge.models.mapsam.config import SamConfig
        from mapsam_edge.models.pretrained import initialise_sam_weights

        torch.manual_seed(0)
        config = SamConfig(
            32, 12, 2, 8, 3, (2, 5, 8, 11), grid_size=10, embedding_dim=64, decoder_mlp_dim=64
        )
        weights = initialise_sam_weights(config)
        for key, weight in weights.items():
            if "pos_embed" in key or "rel_pos" in key:  # SAM initialises these to zero.
                weight.normal_(std=0.2)
        torch.save(weights, path)

    return build_once("tiny_sam.pth", write_base)


@pytest.fixture(scope="session")
def tiny_options(tiny_base):
    return {"base": tiny_base, "tile_size": 64, "input_size": 64, "taps": (0, 2), "rank": 4}


@pytest.fixture(scope="session")
def labelled_directory(tmp_path_factory):
    """Synthetic sheets and labels in the MapSAM authors' layout."""
    dataset_root = tmp_path_factory.mktemp("data") / "blobs"
    for seed, split in enumerate(["train"] * 4 + ["val", "test"]):
        pixels, label = draw_sheet(192, 256, seed)
        for subdirectory, image in ((split, pixels), (f"annotation/{split}", label)):
            (dataset_root / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(dataset_root / subdirectory / f"{seed}.png", dpi=(400, 400))
    return dataset_root


@pytest.fixture(scope="session")
def scan_directory(tmp_path_factory):
    """Six unlabelled sheets and one corrupt file."""
    scan_root = tmp_path_factory.mktemp("scans")
    for seed in range(6):
        write_raster(scan_root / f"{seed}.tif", draw_sheet(280, 280, 10 + seed)[0])
    (scan_root / "broken.tif").write_bytes(b"II*\0")
    return scan_root


@pytest.fixture(scope="session")
def tiny_checkpoint(build_once, labelled_directory, tiny_options):
    return build_once(
        "blobs.pt",
        lambda path: mapsam_edge.train(labelled_directory, path, steps=150, **tiny_options),
    )


@pytest.fixture(scope="session")
def tiny_bundle(build_once, tiny_checkpoint, tiny_base):
    return build_once(
        "blobs.mapsam", lambda path: mapsam_edge.export(tiny_checkpoint, path, base=tiny_base)
    )


@pytest.fixture(scope="session")
def two_feature_labels(tmp_path_factory):
    """Red is labelled on all training images, and blue on half of them."""
    dataset_root = tmp_path_factory.mktemp("two")
    for seed, split in enumerate(["train"] * 6 + ["val", "test"]):
        pixels, masks = draw_two_feature_sheet(seed)
        if seed < 3:
            del masks["blue"]
        images = {"images": pixels} | {f"masks/{feature}": mask for feature, mask in masks.items()}
        for subdirectory, image in images.items():
            (dataset_root / split / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(dataset_root / split / subdirectory / f"{seed}.png")
    return dataset_root


@pytest.fixture(scope="session")
def two_feature_bundle(build_once, two_feature_labels, tiny_options):
    def write_bundle(path):
        checkpoint_path = path.with_suffix(".pt")
        mapsam_edge.train(two_feature_labels, checkpoint_path, steps=250, **tiny_options)
        mapsam_edge.export(checkpoint_path, path, base=tiny_options["base"])

    return build_once("two.mapsam", write_bundle)


@pytest.fixture(scope="session")
def roads_bundle(build_once):
    """The full-size network with INT8 if the reference data exists."""

    def write_bundle(path):
        samples = [DATA_DIRECTORY / "dufour-roads-10" / "train"] if DATA_DIRECTORY.is_dir() else []
        checkpoint_path = REPOSITORY_ROOT / "examples" / "roads.pth"
        mapsam_edge.export(checkpoint_path, path, samples=samples)

    return build_once("roads.mapsam", write_bundle)
