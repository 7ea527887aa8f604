"""Random training crops, with the same geometric augmentation for image and label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from mapsam_edge.labels.sample import Sample
from mapsam_runtime.arrays import THRESHOLD_UINT8, Array

_CELL_SIZE = 8  # Pixels. Crop positions are indexed by cell, to keep the index of a sheet small.


@dataclass(frozen=True)
class Augmentation:
    """Probabilities are per crop. The defaults apply only 90-degree rotations and flips."""

    translate: bool = False  # If false, a crop covers the whole of a tile-sized sample.
    rotation_probability: float = 0.0  # Of a further rotation by up to `max_angle` degrees
    max_angle: float = 180.0
    max_zoom: float = 1.0  # The scale factor is from 1 / max_zoom to max_zoom.
    zoom_probability: float = 1.0
    interpolation: int = cv2.INTER_CUBIC  # INTER_LINEAR is faster, with more blur.
    colour_jitter: float = 0.0  # Strength; simulates another scanner or edition
    foreground_probability: float = 0.0  # Of a crop positioned on foreground
    background_probability: float = 0.0  # Of a crop mirrored from a background-only window
    cutmix_probability: float = 0.0  # Of pasting in a part of a second crop


class CropSampler:
    """Batches depend only on `seed` and the step, so a resumed run reproduces them."""

    def __init__(
        self, samples: Sequence[Sample], crop_size: int, augmentation: Augmentation, seed: int
    ) -> None:
        self.samples, self.crop_size = samples, crop_size
        self.augmentation, self.seed = augmentation, seed
        masks = [sample.label_valid_mask[::_CELL_SIZE, ::_CELL_SIZE].max(2) for sample in samples]
        self._valid_cells = _CellIndex(masks)
        masks_by_sample = [np.moveaxis(_pool_foreground(sample), 2, 0) for sample in samples]
        indexes = map(_CellIndex, zip(*masks_by_sample, strict=True))
        self._foreground_cells = [index for index in indexes if index.cell_count]  # Per feature

    def sample_batch(self, step: int, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return uint8 tiles (N, H, W, 3), labels from 0 to 1 and their valid masks."""
        rng = np.random.default_rng((self.seed, step))
        crops = [self._sample_crop(rng) for _ in range(batch_size)]
        tiles, labels, valid_masks = map(np.stack, zip(*crops, strict=True))
        return torch.from_numpy(tiles), _to_nchw(labels).div_(255), _to_nchw(valid_masks)

    def _sample_crop(self, rng: np.random.Generator) -> list[Array]:
        is_background = rng.random() < self.augmentation.background_probability
        layers = self._extract_crop(rng, is_background)
        if rng.random() < self.augmentation.cutmix_probability:
            height, width = rng.integers(self.crop_size // 3, self.crop_size + 1, 2)
            top, left = (rng.choice([0, self.crop_size - length]) for length in (height, width))
            window = np.s_[top : top + height, left : left + width]
            for layer, source in zip(layers, self._extract_crop(rng, is_background), strict=True):
                layer[window] = source[window]
        if self.augmentation.colour_jitter:
            layers[0] = _jitter_colours(layers[0], self.augmentation.colour_jitter, rng)
        return layers

    def _extract_crop(self, rng: np.random.Generator, is_background: bool) -> list[Array]:
        """Return pixels, labels and valid mask, each uint8 (H, W, channels)."""
        augmentation, cells = self.augmentation, self._valid_cells
        if self._foreground_cells and rng.random() < augmentation.foreground_probability:
            # Uniform over features, so that a rare feature is sampled as often as a common one.
            cells = self._foreground_cells[rng.integers(len(self._foreground_cells))]
        sample_index, row, column = cells.sample_position(rng)
        sample = self.samples[sample_index]
        bounds = np.array([[0, 0], sample.shape])  # [[top, left], [bottom, right]]
        if is_background:
            sample, bounds = self._find_background_window(rng) or (sample, bounds)
        centre = np.add([row, column], rng.integers(-self.crop_size // 2, self.crop_size // 2, 2))
        max_offset = self.crop_size // 4 if augmentation.translate else 0
        midpoint = bounds.sum(0) // 2
        min_centre = np.minimum(bounds[0] + self.crop_size // 2, midpoint) - max_offset
        max_centre = np.maximum(bounds[1] - self.crop_size // 2, midpoint) + max_offset
        centre = centre.clip(min_centre, max_centre)

        angle = rng.integers(4) * math.pi / 2
        if rng.random() < augmentation.rotation_probability:
            angle += math.radians(rng.uniform(-augmentation.max_angle, augmentation.max_angle))
        cosine, sine = math.cos(angle), math.sin(angle)
        transform = np.array([[cosine, -sine], [sine, cosine]]) * [rng.choice([-1, 1]), 1]
        if augmentation.zoom_probability == 1 or rng.random() < augmentation.zoom_probability:
            transform *= augmentation.max_zoom ** rng.uniform(-1, 1)
        return self._warp_crop(sample, bounds, centre, transform)

    def _find_background_window(self, rng: np.random.Generator) -> tuple[Sample, Array] | None:
        """Find a large labelled window with no foreground; small datasets rarely contain one."""
        for target_size in np.linspace(self.crop_size, self.crop_size / 6, 40):
            sample_index, row, column = self._valid_cells.sample_position(rng)
            sample = self.samples[sample_index]
            shape = (target_size * rng.uniform(0.6, 1.4, 2)).astype(int).clip(1, sample.shape)
            top, left = origin = np.minimum([row, column], np.array(sample.shape) - shape)
            crop = sample.crop_window(np.s_[top : top + shape[0], left : left + shape[1]])
            if crop.label.max() <= THRESHOLD_UINT8 and crop.label_valid_mask.any(2).all():
                return sample, np.array([origin, origin + shape])
        return None

    def _warp_crop(
        self, sample: Sample, bounds: Array, centre: Array, transform: Array
    ) -> list[Array]:
        """Apply the 2 x 2 `transform` about `centre`, with reflection padding beyond `bounds`."""
        radius = math.ceil(np.abs(transform).sum(1).max() * self.crop_size / 2) + 2
        start, stop = np.maximum(bounds[0], centre - radius), np.minimum(bounds[1], centre + radius)
        crop = sample.crop_window(np.s_[start[0] : stop[0], start[1] : stop[1]])
        # Maps output (x, y) to `crop` (x, y). Integer coordinates are pixel centres.
        linear_part = transform.T[::-1, ::-1]
        offset = (centre - start)[::-1] - 0.5 - linear_part.sum(1) * (self.crop_size - 1) / 2
        matrix, shape = np.column_stack([linear_part, offset]).round(9), (self.crop_size,) * 2
        return [
            np.atleast_3d(cv2.warpAffine(layer, matrix, shape, None, flags, cv2.BORDER_REFLECT))
            for layer, flags in (
                (crop.pixels, cv2.WARP_INVERSE_MAP | self.augmentation.interpolation),
                (crop.label, cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR),
                (crop.label_valid_mask.astype(np.uint8), cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST),
            )
        ]


class _CellIndex:
    """Uniform sampling over the true cells of several masks."""

    def __init__(self, masks: Sequence[Array]) -> None:
        self._mask_widths = [mask.shape[1] for mask in masks]
        self._flat_indices = [np.flatnonzero(mask).astype(np.int32) for mask in masks]
        self._cumulative_counts = np.cumsum([len(indices) for indices in self._flat_indices])
        self.cell_count = int(self._cumulative_counts[-1])

    def sample_position(self, rng: np.random.Generator) -> tuple[int, int, int]:
        """Return the index of a mask, and the row and column of a cell in pixels."""
        cell_index = rng.integers(self.cell_count)
        index = int(np.searchsorted(self._cumulative_counts, cell_index, side="right"))
        flat_index = int(self._flat_indices[index][cell_index - self._cumulative_counts[index]])
        row, column = divmod(flat_index, self._mask_widths[index])
        return index, row * _CELL_SIZE, column * _CELL_SIZE


def _pool_foreground(sample: Sample) -> Array:
    maxima = sample.label
    for axis in (0, 1):
        maxima = np.maximum.reduceat(maxima, np.arange(0, maxima.shape[axis], _CELL_SIZE), axis)
    return (maxima > THRESHOLD_UINT8) & sample.label_valid_mask[::_CELL_SIZE, ::_CELL_SIZE]


def _to_nchw(crops: Array) -> Tensor:
    return torch.from_numpy(crops.transpose(0, 3, 1, 2).astype(np.float32, order="C"))


def _jitter_colours(image: Array, strength: float, rng: np.random.Generator) -> Array:
    def sample_uniform(mean: float, spread: float, value_count: int = 1) -> Array:
        return mean + strength * rng.uniform(-spread, spread, value_count)

    saturation, gamma = sample_uniform(0.9, 0.7), np.exp(sample_uniform(0, 0.35))
    black_level = sample_uniform(0, 0.1)
    level_range = sample_uniform(1, 0.12) * sample_uniform(1, 0.05, 3) - black_level
    rgb_image = cv2.transform(image, saturation * np.eye(3) + (1 - saturation) / 3)
    curves = black_level + np.linspace(0, 1, 256)[:, None, None] ** gamma * level_range
    return cv2.LUT(rgb_image, (255 * curves).round().clip(0, 255).astype(np.uint8))
