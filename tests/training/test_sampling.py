"""Training crops and validation tiles."""

import numpy as np
import pytest

from mapsam_edge.labels.sample import Sample
from mapsam_edge.training.augmentation import Augmentation, CropSampler
from mapsam_edge.training.sampling import select_stratified_tiles
from tests.helpers import compute_iou, draw_sheet


@pytest.mark.parametrize("seed", range(10))
def test_crop_sampler_keeps_image_and_label_aligned(seed):
    rng, samples = np.random.default_rng(seed), []
    for index in range(3):
        mask = draw_sheet(*rng.integers(40, 200, 2), seed=seed + index)[1][..., None]
        pixels = np.where(mask, 30, 220).astype(np.uint8).repeat(3, 2)
        samples.append(Sample("", pixels, mask * np.uint8(255), np.ones_like(mask)))
    augmentation = Augmentation(
        translate=True,
        rotation_probability=0.6,
        max_zoom=1.4,
        colour_jitter=0.5,
        foreground_probability=0.5,
        background_probability=0.2,
        cutmix_probability=0.5,
    )
    tiles, labels, valid_masks = CropSampler(samples, 64, augmentation, seed).sample_batch(0, 16)
    grey_values, foreground = tiles.float().mean(-1).numpy(), labels[:, 0].numpy() > 0.5
    assert valid_masks.all() and compute_iou(grey_values < 125, foreground) > 0.97
    assert not foreground[grey_values > 185].any() and foreground[grey_values < 65].all()


@pytest.mark.parametrize(("probability", "expected"), [(0.0, 0), (1.0, 20)])
def test_crop_sampler_creates_background_crops_from_foreground_tiles(probability, expected):
    label = np.zeros((64, 64, 1), np.uint8)
    label[28:34] = 255
    sample = Sample("", np.zeros((64, 64, 3), np.uint8), label, label >= 0)
    sampler = CropSampler([sample], 64, Augmentation(background_probability=probability), 0)
    _, labels, _ = sampler.sample_batch(0, 20)
    assert (labels.amax((1, 2, 3)) < 0.5).sum() == expected


def test_select_stratified_tiles_includes_rare_feature():
    label = np.zeros((3200, 3200, 1), np.uint8)
    label[1000, 1000] = 255
    tiles = select_stratified_tiles([Sample("a", label, label, label >= 0)], 32, 16)
    assert [tile.foreground.any() for tile in tiles] == [True] + [False] * 15
