"""One labelled image in memory."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mapsam_edge.inputs.patches import downsample_image
from mapsam_runtime.arrays import THRESHOLD_UINT8, Mask, Pixels


@dataclass(frozen=True)
class Sample:
    name: str
    pixels: Pixels  # (H, W, 3)
    label: NDArray[np.uint8]  # (H, W, features). Foreground is above 127; pseudo-labels are soft.
    label_valid_mask: Mask  # (H, W, features). False for unlabelled and nodata pixels.

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def foreground(self) -> Mask:
        return (self.label > THRESHOLD_UINT8) & self.label_valid_mask

    def crop_window(self, window: tuple[slice, slice], name: str | None = None) -> "Sample":
        label, valid_mask = self.label[window], self.label_valid_mask[window]
        return Sample(name or self.name, self.pixels[window], label, valid_mask)

    def select_feature(self, feature_index: int, name: str | None = None) -> "Sample":
        channel_slice = np.s_[..., feature_index : feature_index + 1]
        label, valid_mask = self.label[channel_slice], self.label_valid_mask[channel_slice]
        return Sample(name or self.name, self.pixels, label, valid_mask)

    def downsample_by(self, factor: int) -> "Sample":
        if factor == 1:
            return self
        pixels, label = downsample_image(self.pixels, factor), downsample_image(self.label, factor)
        valid_mask = downsample_image(self.label_valid_mask * np.uint8(255), factor) == 255
        return Sample(self.name, pixels, label, valid_mask)

    def split_tiles(self, tile_size: int, cover_edges: bool = False) -> list["Sample"]:
        """Return the non-overlapping tiles that have valid labels. A smaller image is one tile.

        `cover_edges` adds overlapping tiles for the remainder at the right and bottom edges.
        """
        tops, lefts = (
            sorted({*range(0, max_offset + 1, tile_size), max_offset * cover_edges})
            for max_offset in (max(0, length - tile_size) for length in self.shape)
        )
        tiles = (
            self.crop_window(np.s_[y : y + tile_size, x : x + tile_size], f"{self.name} x{x} y{y}")
            for y, x in product(tops, lefts)
        )
        return [tile for tile in tiles if tile.label_valid_mask.any()]
