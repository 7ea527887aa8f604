"""Reads the raw samples of one page of an image file through GDAL."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader
from rasterio.windows import Window as RasterioWindow

from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.errors import TooLargeError, describe_cause
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.sheets.colour import ColourConverter
from mapsam_runtime.sheets.header import Header
from mapsam_runtime.sheets.jpeg import is_benign_warning
from mapsam_runtime.sheets.row_buffer import RowBuffer
from mapsam_runtime.sheets.source import STRIP_HEIGHT, Window, split_into_strips

MAX_BUFFER_BYTES = 4 << 30
# Above _SMALL_BUFFER_BYTES, the ratio of buffer size to file size must be achievable by a codec.
_SMALL_BUFFER_BYTES, _MAX_CODEC_RATIO = 256 << 20, 2000
_MIN_PIXELS_FOR_THREADS = 4_000_000


class Samples(NamedTuple):
    values: Array  # (rows, columns, bands)
    valid_mask: Mask | None  # False where alpha or the mask band is 0, or a value is not finite
    nodata_mask: Mask | None  # True where a pixel equals nodata, as valid map pixels may too
    alpha: Array | None


class Decoder:
    """An instance may move between threads, so every read configures GDAL again."""

    def __init__(self, path: Path, header: Header, display_name: str) -> None:
        self._path, self._header, self._is_strict_mode = path, header, True
        self.dataset = dataset = self._open_dataset()
        try:
            self.dtype = np.dtype(dataset.dtypes[0])
            self.converter = ColourConverter(dataset, header, display_name)
            block_height, block_width = dataset.block_shapes[0]
            row_bytes = max(block_width, dataset.width) * dataset.count * self.dtype.itemsize
            buffer_bytes = max(block_height * row_bytes, header.buffer_bytes)
            validate_buffer_size(buffer_bytes, path.stat().st_size, display_name)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.dataset.close()

    def configure_gdal(self) -> AbstractContextManager[None]:
        gdal_options = {}
        if self._header.is_planar:  # Otherwise single-strip planes are decoded for every read.
            gdal_options["GDAL_ENABLE_TIFF_SPLIT"] = "NO"
        if self._header.colour_space:  # Raw CMYK is needed to apply an ICC profile.
            gdal_options["GDAL_JPEG_TO_RGB"] = "NO"
        if not self._is_strict_mode:
            gdal_options["GDAL_ERROR_ON_LIBJPEG_WARNING"] = "FALSE"
        return configure_gdal(**gdal_options)

    @property
    def bit_depth(self) -> int:
        """The bits per sample that the file declares."""
        return int(self.dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * self.dtype.itemsize))

    @property
    def has_nodata_value(self) -> bool:
        with self.configure_gdal():
            return MaskFlags.nodata in self.dataset.mask_flag_enums[0]

    def read_window(self, window: Window, downsample_factor: int = 1) -> Samples:
        try:
            with self.configure_gdal():
                return self._read_samples(window, window.get_downsampled_shape(downsample_factor))
        except RasterioIOError as error:
            self._disable_strict_mode_or_raise(error)
        self.close()
        self.dataset = self._open_dataset()
        return self.read_window(window, downsample_factor)

    def read_strips(self) -> Iterator[Samples]:
        """Reads are aligned to block boundaries, so that every block is decoded once."""
        block_height = self.dataset.block_shapes[0][0]
        read_height = math.ceil(STRIP_HEIGHT / block_height) * block_height
        height, width = self.dataset.shape
        chunks = map(self.read_window, split_into_strips(height, width, read_height))
        value_buffer, *mask_buffers = buffers = [RowBuffer() for _ in Samples._fields]
        for top in range(0, height, STRIP_HEIGHT):
            bottom = min(height, top + STRIP_HEIGHT)
            while value_buffer.row_count < bottom:
                for buffer, array in zip(buffers, next(chunks), strict=True):
                    if array is not None:
                        buffer.append(array)
            masks = [
                buffer.take_rows(top, bottom) if buffer.row_count else None
                for buffer in mask_buffers
            ]
            yield Samples(value_buffer.take_rows(top, bottom), *masks)

    def _open_dataset(self) -> DatasetReader:
        header, dataset_name = self._header, str(self._path)
        if header.ifd_index:
            dataset_name = f"GTIFF_DIR:{header.ifd_index + 1}:{dataset_name}"
        if header.driver == "GTiff" and header.colour_space in ("cmyk", "lab", "icc-lab"):
            dataset_name = f"GTIFF_RAW:{dataset_name}"
        is_large = math.prod(header.shape) > _MIN_PIXELS_FOR_THREADS
        open_options = {"num_threads": "all_cpus"} if header.is_compressed_tiff and is_large else {}
        try:
            with self.configure_gdal():
                return DatasetReader(dataset_name, driver=header.driver, **open_options)
        except RasterioIOError as error:
            self._disable_strict_mode_or_raise(error)
        return self._open_dataset()

    def _disable_strict_mode_or_raise(self, error: RasterioIOError) -> None:
        is_strict_jpeg = self._is_strict_mode and self._header.driver == "JPEG"
        if not (is_strict_jpeg and is_benign_warning(describe_cause(error), self._path)):
            raise error
        self._is_strict_mode = False

    def _read_samples(self, source_window: Window, shape: tuple[int, int]) -> Samples:
        dataset, band_indexes = self.dataset, self.converter.band_indexes
        top, left, height, width = source_window
        window = RasterioWindow(left, top, width, height)
        values = np.empty((*shape, len(band_indexes)), self.dtype)
        resampling = Resampling.nearest if self.converter.has_fixed_range else Resampling.average
        read_options = {"window": window, "resampling": resampling}
        dataset.read(band_indexes, out=values.transpose(2, 0, 1), **read_options)

        masks, nodata_mask, alpha = [], None, None
        mask_flags, interpretations = dataset.mask_flag_enums[0], dataset.colorinterp
        if ColorInterp.alpha in interpretations:
            alpha_index = interpretations.index(ColorInterp.alpha) + 1
            alpha = dataset.read(alpha_index, out_shape=shape, **read_options)
            masks.append(alpha > 0)
            if self._header.is_premultiplied:
                values = _unpremultiply_alpha(values, alpha)
        elif MaskFlags.nodata in mask_flags:
            nodata_mask = self._compute_nodata_mask(values, window)
            # A value such as -9999 is outside the colour range, so is invalid everywhere.
            if dataset.nodata is not None and not 0 <= dataset.nodata <= 65535:
                masks, nodata_mask = [~nodata_mask], None
        elif MaskFlags.per_dataset in mask_flags:
            masks.append(dataset.read_masks(1, window=window, out_shape=shape) > 0)
        elif (alpha := self.converter.get_palette_alpha(values)) is not None:
            masks.append(alpha > 0)
        if values.dtype.kind == "f":
            masks += [np.isfinite(band) for band in values.transpose(2, 0, 1)]
        return Samples(values, np.logical_and.reduce(masks) if masks else None, nodata_mask, alpha)

    def _compute_nodata_mask(self, values: Array, window: RasterioWindow) -> Mask:
        """True where all bands are nodata. GDAL's mask band would decode the pixels again."""
        nodata_values = [self.dataset.nodatavals[band - 1] for band in self.converter.band_indexes]
        if None in nodata_values:
            gdal_mask = self.dataset.read_masks(1, window=window, out_shape=values.shape[:2])
            return np.asarray(gdal_mask == 0, bool)
        band_masks = [values[..., index] == value for index, value in enumerate(nodata_values)]
        return np.asarray(np.logical_and.reduce(band_masks))


def validate_buffer_size(buffer_bytes: int, file_bytes: int, display_name: str) -> None:
    max_bytes = min(MAX_BUFFER_BYTES, max(_SMALL_BUFFER_BYTES, file_bytes * _MAX_CODEC_RATIO))
    if buffer_bytes > max_bytes:
        raise TooLargeError(
            f"decoding needs a buffer of {buffer_bytes >> 20:,} MB, above the limit of "
            f"{max_bytes >> 20:,} MB for a file of {file_bytes:,} bytes; save it as a tiled TIFF.",
            path=display_name,
        )


def _unpremultiply_alpha(values: Array, alpha: Array) -> Array:
    max_alpha = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "ui" else 1
    gain = max_alpha / np.maximum(alpha, max_alpha / 65535, dtype=np.float32)
    straight_values: Array = values * gain[..., None]
    if values.dtype.kind != "f":
        straight_values = straight_values.round().clip(0, max_alpha)
    return straight_values.astype(values.dtype)
