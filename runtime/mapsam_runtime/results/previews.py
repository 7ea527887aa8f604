"""Writes the preview, and the review image with crops of the most uncertain windows."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import Array
from mapsam_runtime.results.mask_statistics import CROP_SIZE, UncertainCrop
from mapsam_runtime.results.overview import Overview

FEATURE_COLOUR = (230, 0, 120)


def overlay_mask(image: Image.Image, mask: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    """Return `image` blended with `colour` where `mask` (mode L) is above 0."""
    overlay = image.copy()
    overlay.paste(colour, mask=Image.fromarray(np.asarray(mask) // 8 * 5))
    return overlay


class PreviewWriter:
    def __init__(self, overview: Overview) -> None:
        self._overview, self._sheet = overview, overview.sheet
        self._mask = Image.new("L", overview.image.size)

    def add_mask_strip(self, top: int, mask: Array) -> None:
        self._overview.paste_rows(mask, top, self._mask)

    def save_images(
        self, preview_path: Path | None, review_path: Path | None, crops: Sequence[UncertainCrop]
    ) -> None:
        overlay = self._render_overlay()
        if preview_path:
            # 256 colours are visually equivalent, at 1/3 of the size and 1/4 of the encoding time.
            preview = self._orient_image(overlay).quantize(256, Image.Quantize.FASTOCTREE)
            preview.save(preview_path, "PNG", compress_level=1, compress_type=zlib.Z_HUFFMAN_ONLY)
        if review_path:
            image_pairs = [(self._overview.image, overlay)]
            for crop in crops if max(self._sheet.shape) > CROP_SIZE else ():
                image, mask = Image.fromarray(crop.pixels), Image.fromarray(crop.mask)
                image_pairs.append((image, overlay_mask(image, mask, FEATURE_COLOUR)))
            self._build_montage(image_pairs).save(review_path, "JPEG", quality=80)

    def _render_overlay(self) -> Image.Image:
        mask, gain = self._mask, min(self._overview.downsample_factor, 3)
        if gain > 1:  # Downsampling reduces the contrast of thin lines.
            mask = mask.point(lambda value: min(255, value * gain))
        overlay = overlay_mask(self._overview.image, mask, FEATURE_COLOUR)
        if self._overview.invalid_mask.getbbox():
            overlay = overlay_mask(overlay, self._overview.invalid_mask, (90, 90, 90))
        return overlay

    def _build_montage(self, image_pairs: list[tuple[Image.Image, Image.Image]]) -> Image.Image:
        """Lay out one column for each (image, overlay) pair. The first pair is the whole sheet."""
        rows = [list(map(self._orient_image, row)) for row in zip(*image_pairs, strict=True)]
        for row in rows:
            row[0].thumbnail((2 * CROP_SIZE, CROP_SIZE), Image.Resampling.BOX, reducing_gap=1.0)
        x_offsets = np.cumsum([0, *(image.width + 8 for image in rows[0])]).tolist()
        montage = Image.new("RGB", (x_offsets[-1] - 8, 2 * CROP_SIZE), "white")
        for row_index, row in enumerate(rows):
            for x_offset, image in zip(x_offsets, row, strict=False):
                montage.paste(image, (x_offset, row_index * CROP_SIZE))
        return montage

    def _orient_image(self, image: Image.Image) -> Image.Image:
        if self._sheet.orientation.tag == 1:
            return image
        return Image.fromarray(self._sheet.orientation.to_oriented(np.asarray(image)))
