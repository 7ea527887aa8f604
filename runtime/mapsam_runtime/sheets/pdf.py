"""PDF files as a source of sheets. PDFium renders each page at the resolution of its scan."""

import math
import os
import threading
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pypdfium2
from affine import Affine
from pypdfium2 import raw

from mapsam_runtime.arrays import Pixels
from mapsam_runtime.errors import SheetError
from mapsam_runtime.georef.geopdf import read_page_georeferencing
from mapsam_runtime.sheets.decoder import validate_buffer_size
from mapsam_runtime.sheets.file_source import FileSource
from mapsam_runtime.sheets.header import UnsupportedFormatError
from mapsam_runtime.sheets.row_buffer import crop_windows
from mapsam_runtime.sheets.source import (
    MAX_PAGES,
    ReadOptions,
    Sheet,
    Strip,
    Window,
    split_into_strips,
)

DEFAULT_PPI = 300  # For a page without a scan
_POINTS_PER_INCH = 72
_MIN_SCAN_FRACTION = 0.1  # Images that cover less of a page are logos, not a scan.
_PIXELS_PER_RENDER = 24_000_000  # Large, as PDFium may decode a scan from row 0 for every render
_INSET_PIXELS = 0.05

_pdfium_lock = threading.RLock()  # PDFium is not thread-safe, even across documents.


class _EmbeddedImage(NamedTuple):
    area: float  # In square points
    x_resolution: float  # In pixels per point
    y_resolution: float


class PdfFile(FileSource):
    @cached_property
    def page_count(self) -> int:
        with self.open_document(self.uri) as document, _pdfium_lock:
            page_count = len(document)
        if page_count > MAX_PAGES:
            raise SheetError(f"{page_count} pages, max {MAX_PAGES}; split the PDF.", path=self.uri)
        return page_count

    def open_page(self, page_number: int, read_options: ReadOptions) -> "PdfPage":
        return PdfPage(self, page_number, read_options)

    @contextmanager
    def open_document(self, display_name: str) -> Iterator[pypdfium2.PdfDocument]:
        with self.translate_decode_errors(display_name), self.path.open("rb") as file:
            # PDFium would open a truncated file, and render the missing part blank.
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            if b"%%EOF" not in file.read():
                raise EOFError("the PDF has no end-of-file marker")
            try:
                with _pdfium_lock:
                    document = pypdfium2.PdfDocument(file)
            except pypdfium2.PdfiumError as error:
                if error.err_code not in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                    raise
                message = "the PDF is encrypted; save a copy without its password."
                raise UnsupportedFormatError(message, path=self.uri) from error
            try:
                yield document
            finally:
                with _pdfium_lock:
                    document.close()


class PdfPage(Sheet):
    source: PdfFile

    def __init__(self, source: PdfFile, page: int, read_options: ReadOptions) -> None:
        self.source, self.page = source, page
        with source.open_document(str(self)) as document, _pdfium_lock:
            pdf_page = document[page - 1]
            x_resolution, y_resolution = self._select_resolution(pdf_page)
            self.width = max(1, round(pdf_page.get_width() * x_resolution))
            self.height = max(1, round(pdf_page.get_height() * y_resolution))
            self.validate_size()
            pixels_to_points = self._compute_page_transform(pdf_page)
        self.ppi = x_resolution * _POINTS_PER_INCH, y_resolution * _POINTS_PER_INCH
        result = read_page_georeferencing(source.path, page, ~pixels_to_points)
        self.georeferencing, self.outline = result.georeferencing, result.outline
        self.warnings += tuple(result.warnings)
        for file_name, sidecar_type in source.sidecars.items():
            if sidecar_type != "json":
                self.warnings += (f"{file_name} was not used, as the sheet is a PDF",)
        self.apply_read_options(read_options)

    def read_windows(
        self, windows: Sequence[Window], downsample_factor: int = 1
    ) -> Generator[Strip]:
        with self.source.open_document(str(self)) as document:
            with _pdfium_lock:
                page = document[self.page - 1]
                _inset_images(page)
            for window in windows:
                yield Strip(self._render_window(page, window, downsample_factor), None)

    def read_strips(self, scale: float = 1.0) -> Generator[Strip]:
        windows = split_into_strips(*self.shape, max(1, _PIXELS_PER_RENDER // self.width))
        with closing(self.read_windows(windows)) as chunks:
            # `crop_windows` copies, so a queued strip does not keep its whole chunk in memory.
            strips = crop_windows((chunk.pixels for chunk in chunks), self.get_strip_windows())
            yield from (Strip(pixels, None) for pixels in strips)

    def _render_window(self, page: Any, window: Window, downsample_factor: int) -> Pixels:
        height, width = window.get_downsampled_shape(downsample_factor)
        page_size = Window(0, 0, *self.shape).get_downsampled_shape(downsample_factor)[::-1]
        pixels = np.full((height, width, 3), 255, np.uint8)
        origin = -(window.left // downsample_factor), -(window.top // downsample_factor)
        with _pdfium_lock:
            pointer, flags = pixels.ctypes.data, raw.FPDF_REVERSE_BYTE_ORDER
            bitmap = raw.FPDFBitmap_CreateEx(width, height, raw.FPDFBitmap_BGR, pointer, 3 * width)
            if not bitmap:
                raise MemoryError
            raw.FPDF_RenderPageBitmap(bitmap, page, *origin, *page_size, 0, flags)
            raw.FPDFBitmap_Destroy(bitmap)
        return pixels

    def _select_resolution(self, page: pypdfium2.PdfPage) -> tuple[float, float]:
        """Return the x and y resolution in pixels per point."""
        image_objects, rotation = page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), page.get_rotation()
        images = [image for item in image_objects if (image := self._measure_image(item, rotation))]
        if sum(image.area for image in images) < _MIN_SCAN_FRACTION * math.prod(page.get_size()):
            self.warnings = (f"The page has no scan, and was rendered at {DEFAULT_PPI} ppi",)
            return DEFAULT_PPI / _POINTS_PER_INCH, DEFAULT_PPI / _POINTS_PER_INCH
        # A scan may be tiled, or split into layers of different resolutions.
        max_area = max(image.area for image in images)
        return max((image[1:] for image in images if image.area >= max_area / 2), key=math.prod)

    def _measure_image(self, image: Any, page_rotation: int) -> _EmbeddedImage | None:
        matrix, container = image.get_matrix(), image.container
        while container is not None:
            matrix, container = matrix.multiply(container.get_matrix()), container.container
        width, height = image.get_px_size()
        validate_buffer_size(3 * width * height, self.source.signature.size, str(self))
        if _is_truncated(image):
            raise EOFError("an embedded image has no end marker")
        side_lengths = math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)
        if not min(side_lengths):
            return None
        resolution = width / side_lengths[0], height / side_lengths[1]
        is_rotated = (abs(matrix.b) > abs(matrix.a)) != (page_rotation in (90, 270))
        return _EmbeddedImage(math.prod(side_lengths), *resolution[:: -1 if is_rotated else 1])

    def _compute_page_transform(self, page: pypdfium2.PdfPage) -> Affine:
        converter = pypdfium2.PdfPosConv(page, (0, 0, self.width, self.height, 0))
        origin = np.array(converter.to_page(0, 0))
        x_step = (converter.to_page(self.width, 0) - origin) / self.width
        y_step = (converter.to_page(0, self.height) - origin) / self.height
        return Affine(x_step[0], y_step[0], origin[0], x_step[1], y_step[1], origin[1])


def _is_truncated(image: Any) -> bool:
    """PDFium renders undecodable image data as white, and reports no error."""
    filters = image.get_filters()
    if {"DCTDecode", "JPXDecode"} & set(filters):
        return b"\xff\xd9" not in bytes(memoryview(image.get_data(decode_simple=True))[-4096:])
    if filters[:1] != ["FlateDecode"]:
        return False
    compressed_data, decompressor = memoryview(image.get_data()), zlib.decompressobj()
    for offset in range(0, len(compressed_data), 1 << 16):
        decompressor.decompress(compressed_data[offset : offset + (1 << 16)])
    return not decompressor.eof


def _inset_images(page: pypdfium2.PdfPage) -> None:
    """PDFium rounds image bounds outwards, so any rounding error would resample the whole scan."""
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        x, y = (_INSET_PIXELS / max(1, length) for length in image.get_px_size())
        inset = pypdfium2.PdfMatrix(1 - 2 * x, 0, 0, 1 - 2 * y, x, y)
        image.set_matrix(inset.multiply(image.get_matrix()))
