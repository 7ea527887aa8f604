"""The orientation tag: conversion between the stored pixel grid and the displayed image."""

from dataclasses import dataclass

import numpy as np

from mapsam_runtime.arrays import Array


@dataclass(frozen=True)
class Orientation:
    """The stored image is flipped first, then transposed. `tag` is the TIFF and Exif value."""

    tag: int = 1

    @property
    def flipped_axes(self) -> tuple[bool, bool]:
        """Whether the row order, and the column order, is reversed."""
        return self.tag in (3, 4, 6, 7), self.tag in (2, 3, 7, 8)

    @property
    def is_transposed(self) -> bool:
        return self.tag in (5, 6, 7, 8)

    def get_oriented_shape(self, stored_shape: tuple[int, int]) -> tuple[int, int]:
        return stored_shape[::-1] if self.is_transposed else stored_shape

    def to_oriented(self, stored_image: Array) -> Array:
        flipped_image = self._flip_axes(stored_image)
        return flipped_image.swapaxes(0, 1) if self.is_transposed else flipped_image

    def to_stored(self, image: Array) -> Array:
        return self._flip_axes(image.swapaxes(0, 1) if self.is_transposed else image)

    def to_stored_points(self, oriented_points: Array, stored_shape: tuple[int, int]) -> Array:
        """Convert (N, 2) points, as x and y, from the oriented image to the stored grid."""
        points = oriented_points[:, ::-1] if self.is_transposed else oriented_points
        return np.where(self.flipped_axes[::-1], stored_shape[::-1] - points, points)

    def _flip_axes(self, image: Array) -> Array:
        row_step, column_step = (-1 if is_flipped else 1 for is_flipped in self.flipped_axes)
        return image[::row_step, ::column_step]
