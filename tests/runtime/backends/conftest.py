import ctypes.util

import pytest

from mapsam_runtime.model import Model
from tests.fakes.cuda import install_fake_gpu
from tests.helpers import draw_sheet


@pytest.fixture
def no_gpu():
    if ctypes.util.find_library("cuda") or ctypes.util.find_library("nvcuda"):
        pytest.skip("platform: this test needs a machine without an NVIDIA driver")


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path / "cache"))
    with install_fake_gpu(monkeypatch) as driver:
        yield driver


@pytest.fixture(scope="session")
def thin_bundle(build_once):
    """An untrained thin network of two features, with seeded weights and non-constant outputs."""

    def write_bundle(path):
        import torch

        from mapsam_edge.models.cell_network import TILE_SIZES
        from mapsam_edge.models.thin_bundle import write_thin_bundle
        from mapsam_edge.models.thin_unet import ThinUNet

        torch.manual_seed(0)
        network, tiles = ThinUNet(2), torch.from_numpy(draw_sheet(224, 224)[0][None])
        for _ in range(40):
            network(tiles)  # Updates the batch norm statistics.
        network.shift_thresholds([-2, -2])
        write_thin_bundle(network, Model(("a", "b"), TILE_SIZES), {}, path, None, None, print)

    return build_once("untrained-thin.mapsam", write_bundle)
