import dataclasses

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from mapsam_edge.models.checkpoint import build_network
from mapsam_edge.models.mapsam.attention import compute_masked_attention
from mapsam_edge.models.mapsam.config import NetworkConfig
from mapsam_edge.models.mapsam.dora import DoRA
from mapsam_edge.models.mapsam.prompts import PointSelector
from mapsam_edge.models.mapsam.sam import build_vit
from mapsam_edge.models.pretrained import load_base
from mapsam_edge.models.resize import build_output_matrix, build_spline_matrix, resize_images
from tests.kernels.reference import compute_reference_attention


@pytest.fixture(scope="module")
def base(tiny_base):
    return load_base(tiny_base)


def generate_tiles(tile_count, tile_size, seed=0):
    return torch.from_numpy(
        np.random.default_rng(seed).integers(
            0, 256, (tile_count, tile_size, tile_size, 3), np.uint8
        )
    )


@pytest.mark.parametrize("for_gpu", [False, True])
@pytest.mark.parametrize("grid_size", [2, 3, 6, 8, 10])
@torch.no_grad()
def test_encoder_matches_sam_encoder(base, grid_size, for_gpu):
    tile_size = 8 * grid_size
    encoder = build_network(NetworkConfig(tile_size, tile_size), base).encoder
    encoder.set_attention_layout(for_gpu=for_gpu)
    reference_encoder = build_vit(dataclasses.replace(base.config, grid_size=grid_size))
    weights = {
        k.removeprefix("image_encoder."): w for k, w in base.weights.items() if "image_encoder" in k
    }
    position_embedding = functional.interpolate(
        weights["pos_embed"].permute(0, 3, 1, 2), grid_size, mode="bilinear"
    )
    weights["pos_embed"] = position_embedding.permute(0, 2, 3, 1)
    for name, table in weights.items():
        if "rel_pos" in name and len(table) == 19:
            row_count = 2 * grid_size - 1
            weights[name] = functional.interpolate(table.T[None], row_count, mode="linear")[0].T
    reference_encoder.load_state_dict(weights)

    tiles = generate_tiles(3, tile_size)
    expected = reference_encoder(tiles.flip(-1).permute(0, 3, 1, 2) / 255).flatten(2).mT
    torch.testing.assert_close(encoder(tiles)[:, -1], expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_merge_dora_preserves_outputs(base):
    torch.manual_seed(1)
    network, tiles = build_network(NetworkConfig(40, 64), base), generate_tiles(2, 40)
    base_features = network.encoder(tiles)
    for layer in network.modules():
        if isinstance(layer, DoRA):
            layer.b.normal_(std=0.1)
            layer.magnitude.mul_(torch.rand_like(layer.magnitude) + 0.5)
    expected = network.encoder(tiles)
    network.encoder.merge_dora()
    assert not any(isinstance(layer, DoRA) for layer in network.modules())
    assert (expected - base_features).abs().max() > 0.1
    torch.testing.assert_close(network.encoder(tiles), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_mapsam_prediction_is_independent_of_batch(base):
    network, tiles = build_network(NetworkConfig(40, 64), base), generate_tiles(5, 40)
    expected = torch.cat([network(tile[None]) for tile in tiles])
    torch.testing.assert_close(network(tiles), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("double_softmax", [False, True])
def test_masked_attention_matches_reference_on_large_scores(double_softmax):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(0, 3, (4, token_count, 128)) for token_count in (7, 50, 50))
    mask = rng.normal(size=(4, 50))
    mask[0], mask[1], mask[2, 1:], mask[2, 0] = -1, 1, -1, 1
    actual = compute_masked_attention(
        *(torch.tensor(x).float() for x in (q, k, v, mask)), 8, double_softmax
    ).numpy()
    np.testing.assert_allclose(
        actual, compute_reference_attention(q, k, v, mask, 8, double_softmax), atol=2e-4
    )
    np.testing.assert_allclose(actual[0, 3], v[0].mean(0), atol=1e-5)
    np.testing.assert_allclose(actual[2, 3], v[2, 0], atol=1e-5)
    assert (
        np.abs(actual - compute_reference_attention(q, k, v, mask, 8, not double_softmax)).max() > 1
    )


@pytest.mark.parametrize("seed", range(5))
def test_point_selector_returns_extremes_of_upsampled_logits(seed):
    coarse_logits = torch.randn(40, 6, 6, generator=torch.Generator().manual_seed(seed))
    upsampled_logits = functional.interpolate(coarse_logits[None], 96, mode="bilinear")[0]
    x, y = PointSelector(6, 16)(coarse_logits).long().unbind(-1)
    sorted_logits = upsampled_logits.flatten(1).sort().values
    torch.testing.assert_close(
        upsampled_logits[torch.arange(40)[:, None], y, x], sorted_logits[:, [-1, -2, 0, 1]]
    )
    assert all(len(set(row)) == 4 for row in (y * 96 + x).tolist())


def test_resize_matrices_match_scipy_zoom():
    image = torch.rand(224, 224, generator=torch.Generator().manual_seed(0))
    expected_image = ndimage.zoom(image.numpy(), 512 / 224, order=3)
    np.testing.assert_allclose(
        resize_images(image, build_spline_matrix(224, 512)), expected_image, atol=1e-5
    )
    logits = image[:128, :128]
    upsampled_logits = functional.interpolate(logits[None, None], 512, mode="bilinear")[0, 0]
    expected = ndimage.zoom(upsampled_logits.numpy(), 224 / 512, order=0, mode="nearest")
    np.testing.assert_allclose(
        resize_images(logits, build_output_matrix(128, 512, 224)), expected, atol=1e-5
    )
