"""Image files as a source of sheets."""

import dataclasses
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property

import numpy as np
from rasterio.io import DatasetReader

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.gdal import configure_gdal, make_gdal_path
from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.georef.resolver import resolve_georeferencing
from mapsam_runtime.sheets.collar import Collar
from mapsam_runtime.sheets.decoder import Decoder, Samples
from mapsam_runtime.sheets.file_source import FileSource
from mapsam_runtime.sheets.header import Header, read_headers, to_ppi
from mapsam_runtime.sheets.orientation import Orientation
from mapsam_runtime.sheets.sidecars import validate_raster_sidecars
from mapsam_runtime.sheets.source import ReadOptions, Sheet, Strip, Window
from mapsam_runtime.sheets.thumbnails import is_downsampled_copy
from mapsam_runtime.sheets.white_level import estimate_white_level


class ImageFile(FileSource):
    @property
    def page_count(self) -> int:
        return len(self._page_headers)

    def open_page(self, page_number: int, read_options: ReadOptions) -> "ImagePage":
        page = ImagePage(self, page_number, self._page_headers[page_number - 1], read_options)
        page.load_georeferencing()
        return page

    def open_page_without_profile(self) -> "ImagePage":
        """Open page 1 of a mask, whose class codes an ICC profile would alter."""
        header = dataclasses.replace(self._page_headers[0], icc_profile=None)
        page = ImagePage(self, 1, header, ReadOptions())
        page.load_georeferencing()
        return page

    @contextmanager
    def open_decoder(self, header: Header, display_name: str) -> Iterator[Decoder]:
        with (
            make_gdal_path(self.path) as path,
            closing(Decoder(path, header, display_name)) as decoder,
        ):
            yield decoder

    @cached_property
    def _page_headers(self) -> list[Header]:
        with self.translate_decode_errors(self.uri), configure_gdal():
            validate_raster_sidecars(self.path)
            headers = read_headers(self.path)
        return [header for header in headers if not self._is_thumbnail(header, headers)]

    def _is_thumbnail(self, header: Header, headers: list[Header]) -> bool:
        """Compare pixels: some programs do not flag thumbnails, and a small page may be a map."""
        index = headers.index(header)
        candidates = dict.fromkeys([headers[0], *headers[max(0, index - 1) : index + 2]])
        try:
            return any(
                is_downsampled_copy(
                    ImagePage(self, 1, header, ReadOptions()),
                    ImagePage(self, 1, candidate, ReadOptions()),
                )
                for candidate in candidates
                if min(np.divide(candidate.shape, header.shape)) > 1.9
            )
        except SheetError:  # Keep `header` as a page, so that the error is reported.
            return False


class ImagePage(Sheet):
    source: ImageFile

    def __init__(self, source: ImageFile, page: int, header: Header, options: ReadOptions) -> None:
        self.source, self.page, self._header, self._read_options = source, page, header, options
        self.orientation = Orientation(header.orientation if 1 <= header.orientation <= 8 else 1)
        self._white_level: float | None = None  # Both are lazy, as each reads the whole file.
        self._collar: Collar | None = None
        self.height, self.width = header.shape
        self.validate_size()
        with self.open_decoder() as decoder, decoder.configure_gdal():
            dataset = decoder.dataset
            self.height, self.width = dataset.shape  # A JPEG 2000 `Header` has no shape.
            self.validate_size()
            self.georeferencing = Georeferencing.from_dataset(dataset)
            self.ppi = header.ppi or _read_jpeg2000_ppi(dataset)
            self._declared_crs = dataset.crs or None  # May exist without a transform
            file_names = dataset.files if source.sidecars else []
            self._gdal_suffixes = {os.path.splitext(name)[1].lower() for name in file_names}

    def load_georeferencing(self) -> None:
        """Combine the embedded georeferencing with the sidecars and the read options."""
        source, georeferencing, suffixes = self.source, self.georeferencing, self._gdal_suffixes
        with configure_gdal(), source.translate_os_errors():
            if source.sidecars and self.page == 1:
                paths = map(source.path.with_name, source.sidecars)
                sidecars = dict(zip(paths, source.sidecars.values(), strict=True))
                if not georeferencing.is_georeferenced:
                    georeferencing = Georeferencing(self._declared_crs)
                result = resolve_georeferencing(georeferencing, self.shape, sidecars, suffixes)
                self.georeferencing, self.outline = result.georeferencing, result.outline
                self.warnings = tuple(result.warnings)
            self.apply_read_options(self._read_options)

    def read_windows(
        self, windows: Sequence[Window], downsample_factor: int = 1
    ) -> Generator[Strip]:
        with self.open_decoder() as decoder:
            self._analyse_samples(decoder)
            for window in windows:
                samples = decoder.read_window(window, downsample_factor)
                yield self._to_strip(decoder, samples, window, downsample_factor)

    def read_strips(self, scale: float = 1.0) -> Generator[Strip]:
        with self.open_decoder() as decoder:
            self._analyse_samples(decoder)
            windows = self.get_strip_windows()
            for window, samples in zip(windows, decoder.read_strips(), strict=True):
                yield self._to_strip(decoder, samples, window, 1)

    @contextmanager
    def open_decoder(self) -> Iterator[Decoder]:
        """Yield a decoder of the raw samples, and translate decode errors inside the block."""
        with (
            self.source.translate_decode_errors(str(self)),
            self.source.open_decoder(self._header, str(self)) as decoder,
        ):
            yield decoder

    def _to_strip(
        self, decoder: Decoder, samples: Samples, window: Window, downsample_factor: int
    ) -> Strip:
        assert self._white_level is not None
        pixels = decoder.converter.to_srgb(samples.values, self._white_level)
        valid_mask, nodata_mask = samples.valid_mask, samples.nodata_mask
        if self._collar and nodata_mask is not None:
            interior_mask = self._collar.compute_valid_mask(nodata_mask, window, downsample_factor)
            valid_mask = interior_mask if valid_mask is None else valid_mask & interior_mask
        if valid_mask is not None and not valid_mask.all():
            pixels[~valid_mask] = 255
        return Strip(pixels, valid_mask)

    def _analyse_samples(self, decoder: Decoder) -> None:
        if self._white_level is None:
            white_level = self._find_white_level(decoder)
            if decoder.has_nodata_value:
                self._collar = _find_collar(decoder, white_level)
            self._white_level = white_level

    def _find_white_level(self, decoder: Decoder) -> float:
        dtype, converter = decoder.dtype, decoder.converter
        # Programs store fewer bits than they declare only in types of 16 bits or more.
        if dtype.kind == "u" and (decoder.bit_depth < 16 or converter.has_fixed_range):
            return float(2**decoder.bit_depth - 1)
        sample_count = self.height * self.width * len(converter.band_indexes)
        strips = map(_select_valid_values, decoder.read_strips())
        default_level = self._read_options.white_level
        white_level = estimate_white_level(strips, dtype, sample_count) or default_level
        if not white_level:
            hint = "set the value of white with --white-level, such as 4095 for 12-bit data"
            raise SheetError(f"the range of the {dtype} values is ambiguous; {hint}.", path=self)
        return white_level


def _find_collar(decoder: Decoder, white_level: float) -> Collar | None:
    if decoder.read_window(Window(0, 0, 1, 1)).nodata_mask is None:
        return None
    masks = (samples.nodata_mask for samples in decoder.read_strips())
    collar = Collar(mask for mask in masks if mask is not None)
    nodata_pixel = np.full((1, 1, len(decoder.converter.band_indexes)), decoder.dataset.nodata or 0)
    colour = decoder.converter.to_srgb(nodata_pixel.astype(decoder.dtype), white_level)
    # A white collar is indistinguishable from a white map background.
    return None if collar.is_background_colour and colour.min() > 200 else collar


def _select_valid_values(samples: Samples) -> Array:
    masks = [] if samples.valid_mask is None else [samples.valid_mask]
    masks += [] if samples.nodata_mask is None else [~samples.nodata_mask]
    return samples.values[np.logical_and.reduce(masks)] if masks else samples.values


def _read_jpeg2000_ppi(dataset: DatasetReader) -> tuple[float, float] | None:
    """GDAL reports the JPEG 2000 resolution under the TIFF tag names."""
    tags = dataset.tags() if dataset.driver == "JP2OpenJPEG" else {}
    unit = int(tags.get("TIFFTAG_RESOLUTIONUNIT", "2").split()[0])
    return to_ppi(tags.get("TIFFTAG_XRESOLUTION"), tags.get("TIFFTAG_YRESOLUTION"), unit)
