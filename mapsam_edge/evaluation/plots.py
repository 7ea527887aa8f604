"""Plots of the differences between predicted masks and labels."""

import dataclasses
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mapsam_edge.labels.sample import Sample
from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.files import atomic_write
from mapsam_runtime.results.previews import FEATURE_COLOUR, overlay_mask

_COLUMN_COUNT, _PADDING, _CAPTION_HEIGHT = 3, 10, 18
_LEGEND = "Green: both.   Pink: model only.   Blue: label only."

type Case = tuple[Sample, Mask]  # A tile and its predicted (H, W, features) mask


def plot_comparison(cases: Sequence[Case], legend: str = _LEGEND) -> Image.Image:
    """Plot each single-feature tile twice: unmodified, and with prediction and label overlaid."""
    tile_size = max([224, *(max(tile.shape) for tile, _ in cases)])
    width, height = 2 * tile_size + 2 * _PADDING, tile_size + _CAPTION_HEIGHT + _PADDING
    row_count, header_height = -(-len(cases) // _COLUMN_COUNT), 2 * _CAPTION_HEIGHT
    plot = Image.new("RGB", (_COLUMN_COUNT * width, row_count * height + header_height), "white")
    canvas = ImageDraw.Draw(plot)
    canvas.text((_PADDING, 6), legend, "black", font_size=14)
    for index, (tile, prediction) in enumerate(cases):
        row, column = divmod(index, _COLUMN_COUNT)
        left, top = column * width + _PADDING, row * height + header_height
        image = overlay = Image.fromarray(tile.pixels)
        prediction, label = (prediction & tile.label_valid_mask)[..., 0], tile.foreground[..., 0]
        for mask, colour in (
            (prediction & label, (0, 170, 60)),
            (prediction & ~label, FEATURE_COLOUR),
            (label & ~prediction, (0, 90, 255)),
        ):
            overlay = overlay_mask(overlay, Image.fromarray(mask * np.uint8(255)), colour)
        canvas.text((left, top), tile.name[-70:], "black", font_size=12)
        plot.paste(image, (left, top + _CAPTION_HEIGHT))
        plot.paste(overlay, (left + tile_size + 2, top + _CAPTION_HEIGHT))
    return plot


def split_tile_cases(sample: Sample, probabilities_uint8: Array, tile_size: int) -> list[Case]:
    """Pair each `tile_size` px tile of `sample` with its thresholded prediction."""
    predictions = dataclasses.replace(sample, label=probabilities_uint8).split_tiles(tile_size)
    masks = (prediction.foreground for prediction in predictions)
    return list(zip(sample.split_tiles(tile_size), masks, strict=True))


def split_cases_by_feature(
    cases: list[Case], features: Sequence[str], case_count: int
) -> list[Case]:
    """Return about `case_count` single-feature cases, divided equally among `features`."""
    if len(features) == 1:
        return cases[:case_count]
    selected_cases = []
    for index, feature in enumerate(features):
        feature_cases = [
            (tile.select_feature(index, f"{tile.name}: {feature}"), mask[..., index : index + 1])
            for tile, mask in cases
            if tile.label_valid_mask[..., index].any()
        ]
        feature_cases.sort(key=lambda case: not case[0].foreground.any())
        selected_cases += feature_cases[: max(_COLUMN_COUNT, case_count // len(features))]
    return selected_cases


def select_worst_cases(cases: Sequence[Case], case_count: int = 12) -> list[Case]:
    """Copy the `case_count` cases with most error pixels; views would retain whole sheets."""

    def count_errors(case: Case) -> int:
        return int(np.count_nonzero((case[1] & case[0].label_valid_mask) ^ case[0].foreground))

    return deepcopy(sorted(cases, key=count_errors, reverse=True)[:case_count])


def save_plot(plot: Image.Image, path: Path) -> None:
    with atomic_write(path) as temporary_path:
        plot.save(temporary_path, "PNG")
