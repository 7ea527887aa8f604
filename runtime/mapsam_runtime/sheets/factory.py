"""Selects the `Source` class for a path or URL. The PDF and IIIF modules are imported lazily."""

import os

from mapsam_runtime.files import StrPath
from mapsam_runtime.sheets.image_file import ImageFile
from mapsam_runtime.sheets.sidecars import DirectoryListing
from mapsam_runtime.sheets.source import ReadOptions, Sheet, Source, is_url

IMAGE_EXTENSIONS = (
    ".tif", ".tiff", ".btf", ".jp2", ".j2k", ".jpf", ".jpx", ".jpg", ".jpeg", ".jpe", ".jfif",
    ".png", ".bmp", ".gif", ".webp",
)  # fmt: skip
SHEET_EXTENSIONS = (*IMAGE_EXTENSIONS, ".pdf")


def create_source(uri: StrPath, listing: DirectoryListing | None = None) -> Source:
    """`uri` is a file path, or the URL of one IIIF image."""
    uri = os.fspath(uri)
    if is_url(uri):
        from mapsam_runtime.sheets.iiif.http_client import Link
        from mapsam_runtime.sheets.iiif.image import IiifImage

        return IiifImage(Link(uri))
    if uri.lower().endswith(".pdf"):
        from mapsam_runtime.sheets.pdf import PdfFile

        return PdfFile(uri, listing)
    return ImageFile(uri, listing)


def open_sheet(uri: StrPath, page: int = 1, read_options: ReadOptions | None = None) -> Sheet:
    return create_source(uri).open_page(page, read_options or ReadOptions())
