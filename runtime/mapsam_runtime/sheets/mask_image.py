"""Reads a mask image as run-length encoded colour codes, and collects their statistics."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rasterio.enums import MaskFlags

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.decoder import Decoder, Samples
from mapsam_runtime.sheets.image_file import ImageFile

# A code is a pixel's stored value, 0xRRGGBB in a colour image, or one of these sentinels.
TRANSPARENT, NODATA, MASKED = -1, -2, -3  # Zero alpha; the nodata value; zero in the mask band
MAX_CLASS_INDEX = 32  # Grey levels up to this display as black, so are read as class indices.
_MAX_DISCRETE_VALUES = 32  # A mask with antialiased edges exceeds this count.
_MAX_COLOURS = 100_000
NOT_A_MASK_MESSAGE = "too many colours for a mask ({}); check the labels directory."


class MaskImage:
    def __init__(self, path: Path) -> None:
        self.path, self.sheet = path, ImageFile(path).open_page_without_profile()
        self.pixel_counts: Counter[int] = Counter()  # By code
        self.interior_counts: Counter[int] = Counter()  # By code, without boundary pixels
        # Counts of horizontal runs of 255 by adjacent class indices: "between" (one side),
        # "inside_zero" (neither), "inside_index" (both). "direct" counts edges of 0 and an index.
        self.transition_counts: Counter[str] = Counter()
        with self.sheet.open_decoder() as decoder:
            self._white_level = _find_white_level(decoder, path)
            self._alpha_threshold = _find_alpha_threshold(decoder)
            self.nodata_value = decoder.dataset.nodata
            self.has_one_band = len(decoder.converter.band_indexes) == 1
            for samples in decoder.read_strips():
                self._update_statistics(self._to_codes(decoder, samples))
            self.codes = np.array(sorted(self.pixel_counts))
            self.colours = self._compute_colours(decoder)  # (codes, 3); black for a sentinel

    def read_strips(self, lookup_table: Array) -> Iterator[Array]:
        """Yield strips in which `self.codes[i]` is replaced by `lookup_table[i]`."""
        with self.sheet.open_decoder() as decoder:
            for samples in decoder.read_strips():
                codes = self._to_codes(decoder, samples)
                starts, lengths = _find_runs(codes)
                run_values = lookup_table[np.searchsorted(self.codes, codes.ravel()[starts])]
                yield np.repeat(run_values, lengths).reshape(codes.shape)

    def _to_codes(self, decoder: Decoder, samples: Samples) -> Array:
        values, valid_mask, nodata_mask, alpha = samples
        if not self.has_one_band:
            rgb = decoder.converter.to_srgb(values, self._white_level).astype(np.int32)
            codes: Array = rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
        elif values.dtype == np.uint8:
            codes = values[..., 0]
        else:
            codes = (np.nan_to_num(values[..., 0]) * (255 / self._white_level)).round()
            codes = np.where(codes < 0, MASKED, codes.clip(max=255)).astype(np.int32)
        if nodata_mask is not None:
            codes = np.where(nodata_mask, np.int32(NODATA), codes)
        if alpha is not None:
            codes = np.where(alpha > self._alpha_threshold, codes, np.int32(TRANSPARENT))
        elif valid_mask is not None:
            has_mask_band = decoder.dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
            codes = np.where(valid_mask, codes, np.int32(MASKED if has_mask_band else NODATA))
        return codes

    def _compute_colours(self, decoder: Decoder) -> Array:
        codes = self.codes.clip(min=0)[:, None]
        if self.has_one_band:
            white_level = self._white_level if decoder.dtype == np.uint8 else 255
            colours = decoder.converter.to_srgb(codes.astype(np.uint8)[None], white_level)[0]
        else:
            colours = codes >> np.array([16, 8, 0]) & 255
        return np.where(self.codes[:, None] < 0, 0, colours).astype(int)

    def _update_statistics(self, codes: Array) -> None:
        starts, lengths = _find_runs(codes)
        run_codes = codes.ravel()[starts]
        _add_counts(self.pixel_counts, run_codes, lengths)
        if len(self.pixel_counts) > _MAX_COLOURS:
            raise SheetError(NOT_A_MASK_MESSAGE.format(f"over {_MAX_COLOURS:,}"), path=self.path)

        rows, columns = np.divmod(starts + lengths // 2, codes.shape[1])
        neighbour_codes = codes[(rows + np.array([[-2], [2]])).clip(0, len(codes) - 1), columns]
        is_interior = (lengths >= 5) & (neighbour_codes == run_codes).all(0)
        _add_counts(self.interior_counts, run_codes[is_interior], lengths[is_interior] - 4)

        grey_step = 1 if self.has_one_band else 0x010101
        is_index = (run_codes > 0) & (run_codes <= MAX_CLASS_INDEX * grey_step)
        is_zero = run_codes == 0
        is_same_row = starts[1:] % codes.shape[1] > 0  # In the row of the previous run
        is_white = (run_codes[1:-1] == 255 * grey_step) & is_same_row[1:] & is_same_row[:-1]
        is_transition = (is_zero[1:] & is_index[:-1]) | (is_zero[:-1] & is_index[1:])
        has_index_before, has_index_after = is_index[:-2][is_white], is_index[2:][is_white]
        self.transition_counts.update(
            between=int((has_index_before != has_index_after).sum()),
            inside_zero=int((~has_index_before & ~has_index_after).sum()),
            inside_index=int((has_index_before & has_index_after).sum()),
            direct=int((is_transition & is_same_row).sum()),
        )


def _find_runs(codes: Array) -> tuple[Array, Array]:
    """Return the flat start index and the length of every horizontal run of one code."""
    is_start = np.ones(codes.shape, bool)
    np.not_equal(codes[:, 1:], codes[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=codes.size)


def _add_counts(count_by_code: Counter[int], codes: Array, weights: Array) -> None:
    unique_codes, indices = np.unique(codes, return_inverse=True)
    code_counts = np.bincount(indices, weights, len(unique_codes)).astype(int)
    count_by_code.update(dict(zip(unique_codes.tolist(), code_counts.tolist(), strict=True)))


def _find_alpha_threshold(decoder: Decoder) -> float:
    """On a transparent background return half the maximum alpha, which may be below opaque.

    On an opaque background return 0, so that the colour alone determines the class.
    """
    max_alpha, transparent_count = 0.0, 0
    for samples in decoder.read_strips():
        if samples.alpha is None:
            return 0
        max_alpha = max(max_alpha, float(samples.alpha.max()))
        transparent_count += samples.alpha.size - int(np.count_nonzero(samples.alpha))
    pixel_count = decoder.dataset.height * decoder.dataset.width
    return max_alpha / 2 if transparent_count > pixel_count / 20 else 0


def _find_white_level(decoder: Decoder, path: Path) -> float:
    """Return the value that is scaled to 255. Small integers are class indices, and not scaled."""
    if decoder.dtype == np.uint8:
        return 1 if decoder.bit_depth == 1 else 255
    largest_values: set[float] = set()
    for values, _, nodata_mask, _ in decoder.read_strips():
        values = values if nodata_mask is None else values[~nodata_mask]
        unique_values = np.unique(values[np.isfinite(values) & (values > 0)])
        largest_values.update(unique_values[-_MAX_DISCRETE_VALUES - 1 :].tolist())
    max_value, class_values = max(largest_values, default=0), largest_values - {65535}
    if decoder.dtype.kind == "f" and 0 < max_value <= 1:
        return max_value
    if max_value <= 255 or (class_values and max(class_values) <= MAX_CLASS_INDEX):
        return 255
    if 1 < len(class_values) < _MAX_DISCRETE_VALUES:
        raise SheetError(f"class code {max_value:g} exceeds 255; use codes from 1.", path=path)
    return max_value
