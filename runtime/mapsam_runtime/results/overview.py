"""The downsampled image, checksum and edge density of a sheet, shared by all features."""

import math
import zlib

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import Array, Pixels
from mapsam_runtime.sheets.source import Sheet
from mapsam_runtime.tiling.pipeline import PredictedStrip

PREVIEW_SIZE = 1600
_ROW_STRIDE = 16  # The checksum and the edge density sample rows at this stride.
_EDGE_CONTRAST = 24  # The uint8 difference between pixels 2 apart; above the background noise


def update_checksum(checksum: int, pixels: Pixels) -> int:
    """Add a strip's `pixels` to the CRC-32 that identifies an image. The initial value is 0."""
    return zlib.crc32(np.ascontiguousarray(pixels[::_ROW_STRIDE]).data, checksum)


class Overview:
    def __init__(self, sheet: Sheet, has_image: bool) -> None:
        self.sheet, self._has_image = sheet, has_image
        # The factor is a power of two, so that the strip height is a multiple of it.
        self.downsample_factor = 2 ** max(0, math.ceil(math.log2(max(sheet.shape) / PREVIEW_SIZE)))
        height, width = (math.ceil(length / self.downsample_factor) for length in sheet.shape)
        self.image = Image.new("RGB", (width, height))
        self.invalid_mask = Image.new("L", (width, height))
        self.checksum = self._edge_count = self._sample_count = self._row_count = 0

    @property
    def edge_density(self) -> float:
        return self._edge_count / max(1, self._sample_count)

    def add_strip(self, strip: PredictedStrip) -> None:
        """Skip `strip` if it was already added for another feature."""
        if strip.top < self._row_count:
            return
        self._row_count += len(strip.pixels)
        self.checksum = update_checksum(self.checksum, strip.pixels)
        green_channel = strip.pixels[::_ROW_STRIDE, ::2, 1].astype(np.int16)
        self._edge_count += int(np.count_nonzero(np.abs(np.diff(green_channel)) > _EDGE_CONTRAST))
        self._sample_count += green_channel.size
        if self._has_image:
            self.paste_rows(strip.pixels, strip.top, self.image)
            if strip.valid_mask is not None:
                self.paste_rows(~strip.valid_mask * np.uint8(255), strip.top, self.invalid_mask)

    def paste_rows(self, rows: Array, top: int, target_image: Image.Image) -> None:
        """Downsample `rows`, which start at sheet row `top`, into `target_image`."""
        # Averaging 4 x 4 evenly spaced pixels is visually equivalent to averaging all of them.
        stride = max(1, self.downsample_factor // 4)
        image = Image.fromarray(rows)
        if stride > 1:
            image_size = math.ceil(image.width / stride), math.ceil(image.height / stride)
            image = image.resize(image_size, Image.Resampling.NEAREST)
        image = image.reduce(self.downsample_factor // stride)
        target_image.paste(image, (0, top // self.downsample_factor))
