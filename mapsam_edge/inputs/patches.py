"""Sampling of patches from sheets, oriented and resampled to a model's scale."""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import Array, Pixels, pad_array
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.model import Model
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.sheets.source import ReadOptions, Sheet, Source, Strip, Window
from mapsam_runtime.tiling.scale import IDENTITY_SCALE, Scale, select_scale

_MIN_PATCH_COUNT = 4  # Takes precedence over `pixel_budget` and `deadline`.

type PadMode = Literal["symmetric", "constant"]


@dataclass(eq=False)
class Patch:
    sheet_uri: str
    name: str
    pixels: Pixels

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).hexdigest()


def resample_for_model(image: Array, sheet: Sheet, scale: Scale) -> Array:
    """Resample `image`, an RGB or mask window on the stored grid of `sheet`, and orient it."""
    height, width = scale.scale_shape((image.shape[0], image.shape[1]))
    if (height, width) != image.shape[:2]:
        resampling = Image.Resampling.LANCZOS if image.ndim == 3 else Image.Resampling.BILINEAR
        image = np.array(Image.fromarray(image).resize((width, height), resampling))
    return np.ascontiguousarray(sheet.orientation.to_oriented(image))


def downsample_image(image: Array, factor: int) -> Array:
    """Replace each `factor` x `factor` block of a uint8 (H, W, C) `image` with its mean."""
    if factor == 1:
        return image
    channels = (Image.fromarray(channel).reduce(factor) for channel in np.moveaxis(image, 2, 0))
    return np.dstack([np.asarray(channel) for channel in channels])


def crop_or_pad(image: Array, tile_size: int, pad_mode: PadMode = "symmetric") -> Array:
    """Crop or pad the bottom and right edges of `image` to `tile_size` x `tile_size` pixels."""
    return pad_array(image[:tile_size, :tile_size], (tile_size, tile_size), pad_mode)


def sample_windows(
    sheet: Sheet,
    window_size: int,
    max_count: int,
    rng: np.random.Generator,
    scale: Scale = IDENTITY_SCALE,
    margin_fraction: float = 0.0,
) -> Iterator[tuple[Window, Strip]]:
    """Read up to `max_count` random grid cells, at most `window_size` px per side at `scale`.

    A nonzero `margin_fraction` is excluded at each sheet edge, and then cells do not overlap.
    """

    def compute_offsets(length: int, extent: int) -> list[int]:
        margin = min(round(margin_fraction * length), (length - extent) // 2)
        cell_count = (length - 2 * margin) // extent if margin_fraction else round(length / extent)
        return [int(offset) for offset in np.linspace(margin, length - margin - extent, cell_count)]

    height = min(sheet.height, math.ceil(window_size / scale.y))
    width = min(sheet.width, math.ceil(window_size / scale.x))
    tops, lefts = compute_offsets(sheet.height, height), compute_offsets(sheet.width, width)
    windows = [Window(top, left, height, width) for top in tops for left in lefts]
    windows = sorted(windows[index] for index in rng.permutation(len(windows))[:max_count])
    return zip(windows, sheet.read_windows(windows), strict=True)


def sample_tiles(sources: Sequence[Source], model: Model, tile_size: int, max_count: int) -> Pixels:
    """Return up to `max_count` tiles as (N, H, W, 3), sampled from `sources` with a fixed seed."""
    rng = np.random.default_rng(0)
    selected_sources = [sources[index] for index in rng.permutation(len(sources))[:max_count]]
    tiles: list[Pixels] = []
    for index, source in enumerate(selected_sources):
        sheet = source.open_page(1, ReadOptions())
        scale = select_scale(sheet, model, SheetOptions())
        tile_count = math.ceil((max_count - len(tiles)) / (len(selected_sources) - index))
        for _, strip in sample_windows(sheet, tile_size, tile_count, rng, scale):
            tiles.append(crop_or_pad(resample_for_model(strip.pixels, sheet, scale), tile_size))
    return np.stack(tiles)


def gather_patches(
    sources: Sequence[Source],
    model: Model,
    size_limits: tuple[int, int],
    pixel_budget: float,
    deadline: float,
    options: SheetOptions,
    seed: int,
    min_patch_count: int = 2,
) -> tuple[list[Patch], list[str]]:
    """Return shuffled patches of about `pixel_budget` pixels, and the unreadable sheets' errors.

    `size_limits` is the patch side length, and the maximum side length of an uncropped sheet.
    `deadline` is a `time.monotonic` value.
    """
    patch_size, max_sheet_size = size_limits
    max_patch_count = max(4, math.ceil(pixel_budget / len(sources) / patch_size**2))
    patches, errors = list[Patch](), []
    for index in np.random.default_rng(seed).permutation(len(sources)):
        if len(patches) >= _MIN_PATCH_COUNT and (pixel_budget <= 0 or time.monotonic() > deadline):
            break
        sheet_patches, rng = [], np.random.default_rng((seed, index))
        try:
            sheet = sources[index].open_page(1, ReadOptions(options.white_level))
            scale = select_scale(sheet, model, options)
            # Crops cover more sheets within `pixel_budget`; a small sheet is faster uncropped.
            is_small_sheet = max(scale.scale_shape(sheet.shape)) <= max_sheet_size
            use_whole_sheet = is_small_sheet and len(sources) >= _MIN_PATCH_COUNT
            window_size = max_sheet_size if use_whole_sheet else patch_size
            for window, strip in sample_windows(sheet, window_size, max_patch_count, rng, scale):
                patch_name = f"{sheet.source.name} ({window.left}, {window.top})"
                pixels = resample_for_model(strip.pixels, sheet, scale)
                sheet_patches.append(Patch(sheet.source.uri, patch_name, pixels))
        except SheetError as error:
            errors.append(str(error))
            continue
        patches += sheet_patches
        pixel_budget -= sum(patch.pixels.size / 3 for patch in sheet_patches)
    if len(patches) < min_patch_count:
        detail = f"at least {min_patch_count} patches are required; got {len(patches)}. Add sheets."
        raise InputError(errors[0]) if errors else InputError(detail, path=sources[0].uri)
    patches.sort(key=lambda patch: hashlib.sha256(f"{seed}{patch.sha256}".encode()).digest())
    return patches, errors
