"""Estimates the sample value that represents white, if the data type does not define the range."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from mapsam_runtime.arrays import Array

_UINT16_MAX = 65535
_MIN_BRIGHT_FRACTION = 0.05  # Above the fraction of hot pixels or overlaid text
_MAX_OUTLIER_FRACTION = 0.001
_MAX_OVERSHOOT = 0.25  # Resampling can exceed the range by this fraction.
_ROW_STRIDE = 3


def estimate_white_level(strips: Iterable[Array], dtype: np.dtype, sample_count: int) -> int | None:
    """Return None if the range is ambiguous. `strips` have about `sample_count` valid samples."""
    is_uint16 = dtype == np.uint16
    candidates_by_kind = {"f": [1, 255], "u": [255], "i": [255] if dtype.itemsize > 1 else []}
    candidates = candidates_by_kind.get(dtype.kind, [])
    early_exit_count = _MIN_BRIGHT_FRACTION / 5 * sample_count / _ROW_STRIDE
    value_count = nonzero_count = 0
    bright_counts, outlier_counts = Counter[int](), Counter[int]()
    for strip in strips:
        values = strip[::_ROW_STRIDE]
        if is_uint16:  # Hot pixels and fills are saturated at any bit depth.
            values = values[values != _UINT16_MAX]
        value_count += values.size
        nonzero_count += int(np.count_nonzero(values))
        if is_uint16:  # Data of 14 bits or fewer stays below a quarter of the range.
            bright_counts[_UINT16_MAX] += int(np.count_nonzero(values > _UINT16_MAX / 4))
            if bright_counts[_UINT16_MAX] > max(value_count / 2, early_exit_count):
                return _UINT16_MAX  # The common case, decided within a few strips
        for white_level in candidates:
            bright_counts[white_level] += int(np.count_nonzero(values > white_level / 4))
            margin = white_level * _MAX_OVERSHOOT
            is_outlier = (values > white_level + margin) | (values < -margin)
            outlier_counts[white_level] += int(np.count_nonzero(is_outlier))

    if not nonzero_count:  # All black, or bilevel
        return _UINT16_MAX if is_uint16 else 255
    for white_level in (_UINT16_MAX, *candidates):
        is_bright = bright_counts[white_level] > _MIN_BRIGHT_FRACTION * nonzero_count
        if is_bright and outlier_counts[white_level] <= _MAX_OUTLIER_FRACTION * value_count:
            return white_level
    return None
