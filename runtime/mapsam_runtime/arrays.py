"""Array type aliases, probability conversions, padding and IoU."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Pixels = NDArray[np.uint8]  # sRGB, channels last
Probabilities = NDArray[np.float32]
Mask = NDArray[np.bool_]

THRESHOLD_UINT8 = 127  # A uint8 probability (0 to 255) above this value is foreground.
ROUNDING_OFFSET = np.float32(0.4999)  # Rounds to nearest; probability 0.5 becomes background.


def to_probabilities(prediction: Array) -> Probabilities:
    """Convert a float32 or uint8 `prediction` to float32 from 0 to 1."""
    is_uint8 = prediction.dtype == np.uint8
    probabilities: Array = prediction / np.float32(255) if is_uint8 else prediction
    return probabilities


def to_probabilities_uint8(prediction: Array) -> Array:
    if prediction.dtype == np.uint8:
        return prediction
    probabilities_uint8: Array = (255 * prediction + ROUNDING_OFFSET).astype(np.uint8)
    return probabilities_uint8


def compute_iou_from_counts(intersection: int, first_area: int, second_area: int) -> float | None:
    """Return the IoU of two masks from their pixel counts, or None if both are empty."""
    union = first_area + second_area - intersection
    return intersection / union if union else None


def pad_array(
    array: Array, shape: Sequence[int], mode: Literal["symmetric", "constant"] = "symmetric"
) -> Array:
    """Pad the ends of the leading axes of `array` to `shape`, by mirroring or with zeros."""
    pad_widths = [(0, 0)] * array.ndim
    for axis, length in enumerate(shape):
        pad_widths[axis] = (0, length - array.shape[axis])
    return np.pad(array, pad_widths, mode) if any(map(any, pad_widths)) else array
