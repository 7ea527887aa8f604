"""Reads a saved mask, which the user may have edited, together with its saved probabilities."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Mask
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.image_file import ImageFile, ImagePage
from mapsam_runtime.sheets.mask_classes import read_binary_mask
from mapsam_runtime.sheets.source import ReadOptions, Sheet


def quantise_probabilities(probabilities_uint8: Array) -> Array:
    """Quantise to 32 values from 0 to 255. No value crosses `THRESHOLD_UINT8`."""
    quantised_values: Array = probabilities_uint8 & 0b1111_1000
    quantised_values |= quantised_values >> 5
    return quantised_values


def open_raster(path: Path) -> ImagePage:
    return ImageFile(path).open_page(1, ReadOptions())


class SavedMask:
    """`is_unmodified` means that the mask is as `infer` wrote it, which allows a faster read."""

    def __init__(
        self, mask_path: Path, probabilities_path: Path | None, is_unmodified: bool
    ) -> None:
        self._edited_mask = None if is_unmodified else read_binary_mask(mask_path)
        self.sheet = open_raster(mask_path)
        self._probability_raster = open_raster(probabilities_path) if probabilities_path else None
        self.has_probabilities = self._probability_raster is not None
        # If True, `read_strips` yields the values 0 and 255 only for user-edited pixels.
        self.has_user_edits = self.has_probabilities and not is_unmodified
        if self._probability_raster and self._probability_raster.shape != self.sheet.shape:
            height, width = self._probability_raster.shape
            detail = f"the mask must be {width} x {height} px; save it without cropping or scaling."
            raise SheetError(detail, path=mask_path)

    def read_strips(self, target_sheet: Sheet | None = None) -> Iterator[Array]:
        """Yield strips of uint8 probabilities. User-edited pixels are 0 or 255."""
        if not self._probability_raster:
            yield from (mask * np.uint8(255) for mask in self._read_masks(target_sheet))
        elif not self._edited_mask:
            yield from _read_values(self._probability_raster)
        else:
            masks, strips = self._read_masks(target_sheet), _read_values(self._probability_raster)
            for mask, probabilities in zip(masks, strips, strict=True):
                unedited_mask = mask == (probabilities > THRESHOLD_UINT8)
                yield np.where(unedited_mask, probabilities.clip(1, 254), mask * np.uint8(255))

    def _read_masks(self, sheet: Sheet | None) -> Iterator[Mask]:
        if self._edited_mask:
            target_sheet = self._probability_raster or sheet or self.sheet
            return self._edited_mask.read_mask_strips(target_sheet)
        return (values > THRESHOLD_UINT8 for values in _read_values(self.sheet))


def _read_values(raster: ImagePage) -> Iterator[Array]:
    with raster.open_decoder() as decoder:
        for samples in decoder.read_strips():
            yield samples.values[..., 0]
