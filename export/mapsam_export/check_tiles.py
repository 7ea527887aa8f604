"""Synthesis of check tiles in which a network detects its features, without any real map pixels."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mapsam_export.stages import StageModules, forward_stages
from mapsam_export.synthetic_map import CHECK_ROAD_COUNTS, draw_check_tiles, draw_map
from mapsam_runtime.arrays import Pixels
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME, Stage

_MAX_STEPS, _TIMEOUT_SECONDS = 60, 60.0
_LEARNING_RATE = 8.0  # In pixel values (0 to 255) per step
_NOISE_STD = 3.0  # In pixel values; keeps the prediction from depending on exact values.
_MIN_FOREGROUND_FRACTION = 0.04  # Of the two optimised tiles
_MAX_UNCERTAIN_RATIO = 0.03  # Uncertain pixels per foreground pixel; typical of real tiles


def synthesise_check_tiles(
    stages: Sequence[Stage], modules: StageModules, tile_size: int, feature_count: int
) -> Pixels:
    """Optimises the first two synthetic tiles until the network predicts features on the roads.

    The unmodified tiles may produce empty masks, which could not be compared.
    """
    tiles = draw_check_tiles(tile_size)
    road_masks = [draw_map(tile_size, tile_size, n, seed=n)[1] for n in CHECK_ROAD_COUNTS[:2]]
    # Each feature is assigned the roads in one range of columns: (N, features, H, W).
    column_features = np.arange(tile_size) * feature_count // tile_size
    feature_columns = column_features == np.arange(feature_count)[:, None, None]
    road_targets = torch.from_numpy(np.stack(road_masks)[:, None] & feature_columns)
    pixels = torch.from_numpy(tiles[:2]).float().requires_grad_()
    optimiser = torch.optim.Adam([pixels], _LEARNING_RATE, betas=(0.7, 0.95))
    generator = torch.Generator().manual_seed(0)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for _ in range(_MAX_STEPS):
        noisy_pixels = pixels + _NOISE_STD * torch.randn(pixels.shape, generator=generator)
        probabilities = forward_stages(stages, modules, {INPUT_NAME: noisy_pixels})[OUTPUT_NAME]
        if _has_converged(probabilities) or time.monotonic() > deadline:
            break
        optimiser.zero_grad()
        # Outside the roads, either class is acceptable if the prediction is confident.
        targets = road_targets | (probabilities > 0.8)
        loss = binary_cross_entropy_with_logits(probabilities.logit(1e-6), targets.float())
        loss.backward(inputs=[pixels])
        optimiser.step()
        pixels.data.clamp_(0, 255)
    tiles[:2] = pixels.detach().round().to(torch.uint8).numpy()
    return tiles


def _has_converged(probabilities: Tensor) -> bool:
    foreground_count = int((probabilities > 0.5).sum())
    uncertain_count = int(((probabilities - 0.5).abs() < 0.05).sum())
    has_foreground = foreground_count >= _MIN_FOREGROUND_FRACTION * probabilities[:, 0].numel()
    return has_foreground and uncertain_count <= _MAX_UNCERTAIN_RATIO * foreground_count
