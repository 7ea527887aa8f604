"""Resizing as matrix products, which give the same result in every backend."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional


def build_spline_matrix(source_size: int, target_size: int) -> Tensor:
    """(target, source): `scipy.ndimage.zoom(order=3)` along one axis."""
    zoom = target_size / source_size, 1
    return torch.from_numpy(ndimage.zoom(np.eye(source_size), zoom, order=3, mode="mirror")).float()


def build_bilinear_matrix(source_size: int, target_size: int) -> Tensor:
    """(target, source): linear interpolation with `align_corners=False`."""
    matrix = functional.interpolate(torch.eye(source_size)[None], target_size, mode="linear")[0]
    return matrix.T.contiguous()


def build_extrapolation_matrix(source_size: int, factor: int) -> Tensor:
    """(source * factor, source): linear interpolation, extrapolated at both ends."""
    padded_identity = functional.pad(torch.eye(source_size), (0, 0, 1, 1))
    padded_identity[0] = 2 * padded_identity[1] - padded_identity[2]
    padded_identity[-1] = 2 * padded_identity[-2] - padded_identity[-3]
    matrix = build_bilinear_matrix(source_size + 2, (source_size + 2) * factor)
    return matrix[factor:-factor] @ padded_identity


def build_mean_matrix(target_size: int, factor: int) -> Tensor:
    """(target, target * factor): average pooling over `factor` pixels."""
    return torch.eye(target_size).repeat_interleave(factor, 1) / factor


def build_output_matrix(logit_size: int, input_size: int, tile_size: int) -> Tensor:
    """(tile, logit): bilinear to `input_size`, then nearest-neighbour to `tile_size`."""
    positions = torch.linspace(0, input_size - 1, tile_size, dtype=torch.float64)
    return build_bilinear_matrix(logit_size, input_size)[positions.add(0.5).long()]


def resize_images(images: Tensor, matrix: Tensor) -> Tensor:
    """(..., source, source) -> (..., target, target)."""
    return matrix @ images @ matrix.T
