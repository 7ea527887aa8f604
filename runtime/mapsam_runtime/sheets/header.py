"""Header metadata that GDAL does not expose: pages, ppi, orientation and colour space."""

import re
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import tifffile
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.source import MAX_PAGES

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SIGNATURE_BYTES = 16
SUPPORTED_FORMATS = "TIFF, JPEG 2000, JPEG, PNG, BMP, GIF, WebP or PDF"
# Files that may contain a scan. A VRT can refer to any URL, which GDAL would open.
UNSUPPORTED_FORMATS = {
    ".vrt": "VRT", ".kmz": "KMZ", ".ecw": "ECW", ".sid": "MrSID", ".img": "Erdas Imagine",
    ".mbtiles": "MBTiles", ".kap": "BSB", ".ozf2": "OZF", ".ozfx3": "OZF", ".bil": "BIL",
    ".psd": "Photoshop", ".psb": "Photoshop", ".xcf": "XCF", ".djvu": "DjVu", ".djv": "DjVu",
    ".heic": "HEIF", ".heif": "HEIF", ".avif": "AVIF", ".jxl": "JPEG XL", ".jxr": "JPEG XR",
    ".tga": "TGA", ".pcx": "PCX", ".ppm": "PNM", ".pgm": "PNM", ".pbm": "PNM", ".pnm": "PNM",
    ".eps": "EPS", ".svg": "SVG", ".zip": "ZIP", ".7z": "7z", ".rar": "RAR", ".tar": "TAR",
    **dict.fromkeys([".dng", ".cr2", ".cr3", ".nef", ".arw", ".iiq", ".raw"], "Camera raw"),
}  # fmt: skip

_SIGNATURE_PATTERNS = {
    "GTiff": b"|".join(map(re.escape, TIFF_SIGNATURES)),
    "JPEG": b"\xff\xd8\xff",
    "PNG": b"\x89PNG",
    "JP2OpenJPEG": b"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "BMP": b"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0",
    "BIGGIF": b"GIF8[79]a",
    "WEBP": b"RIFF....WEBP",
}
_PILLOW_READERS: dict[str, Callable[[BinaryIO], Image.Image]] = {
    "JPEG": JpegImageFile,
    "PNG": PngImageFile,
    "BMP": BmpImageFile,
    "BIGGIF": GifImageFile,
    "WEBP": WebPImageFile,
}
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}  # By TIFF ResolutionUnit: inch, centimetre
_COLOUR_SPACE_BY_PHOTOMETRIC = {0: "min-is-white", 5: "cmyk", 8: "lab", 9: "icc-lab"}
_pillow_limit_lock = threading.Lock()


class UnsupportedFormatError(SheetError):
    """A file is in an unsupported format."""


@dataclass(frozen=True)
class Header:
    """The metadata of one image in a file."""

    driver: str
    shape: tuple[int, int] = (1, 1)
    ifd_index: int = 0  # Among all images of a TIFF, including thumbnails
    ppi: tuple[float, float] | None = None  # (x, y)
    orientation: int = 1
    icc_profile: bytes | None = None
    colour_space: str | None = None  # None for greyscale, palette and RGB
    is_planar: bool = False
    is_compressed_tiff: bool = False
    is_premultiplied: bool = False
    buffer_bytes: int = 0  # Nonzero if the decoder needs the whole image in memory


def detect_driver(prefix: bytes) -> str | None:
    """Return the GDAL driver for a file that starts with `prefix`. No other driver is used."""
    for driver, pattern in _SIGNATURE_PATTERNS.items():
        if re.match(pattern, prefix, re.DOTALL):
            return driver
    return None


def read_headers(path: Path) -> list[Header]:
    """The format is detected from the content, not from the suffix."""
    with path.open("rb") as file:
        prefix = file.read(SIGNATURE_BYTES)
        file.seek(0)
        driver = detect_driver(prefix)
        if driver == "GTiff":
            return _read_tiff_headers(path, file)
        if driver == "JP2OpenJPEG":
            icc_profile = _read_jp2_profile(file) if prefix[4:6] == b"jP" else None
            return [Header(driver, icc_profile=icc_profile)]
        if driver:
            return [_read_pillow_header(driver, path, file)]
    reason = f"the format is not {SUPPORTED_FORMATS}"
    if format_name := UNSUPPORTED_FORMATS.get(path.suffix.lower()):
        reason = f"{format_name} is not supported"
    raise UnsupportedFormatError(f"{reason}; save the sheet as a TIFF.", path=path)


def to_ppi(x_resolution: Any, y_resolution: Any, unit: Any) -> tuple[float, float] | None:
    if unit not in _UNITS_PER_INCH or not x_resolution or not float(x_resolution) > 0:
        return None
    if not y_resolution or not float(y_resolution) > 0:
        y_resolution = x_resolution
    return float(x_resolution) * _UNITS_PER_INCH[unit], float(y_resolution) * _UNITS_PER_INCH[unit]


def _read_tiff_headers(path: Path, file: BinaryIO) -> list[Header]:
    with tifffile.TiffFile(file) as tiff:
        if len(tiff.pages) > MAX_PAGES:
            raise SheetError(f"the TIFF has over {MAX_PAGES} images; split the file.", path=path)
        pages = [page.aspage() for page in tiff.pages]
        # tifffile only logs an invalid next-page offset, or data beyond the end of the file.
        file.seek(tiff.pages.next_page_offset or 0)
        has_invalid_offset = any(file.read(tiff.tiff.offsetsize))
        if has_invalid_offset or max(map(_get_end_offset, pages)) > tiff.filehandle.size:
            raise EOFError("the file ends before the end of its last image")
        largest_page = max(pages, key=lambda page: page.imagewidth * page.imagelength)
        return [
            _parse_tiff_page(index, page)
            for index, page in enumerate(pages)
            if page is largest_page or not (page.is_reduced or page.is_mask)
        ]


def _get_end_offset(page: tifffile.TiffPage) -> int:
    return max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))


def _parse_tiff_page(ifd_index: int, page: tifffile.TiffPage) -> Header:
    get_tag = page.tags.valueof
    x_resolution, y_resolution = (
        ratio[0] / ratio[1] if isinstance(ratio, tuple) and ratio[1] else None
        for ratio in (get_tag("XResolution"), get_tag("YResolution"))
    )
    return Header(
        "GTiff",
        (page.imagelength, page.imagewidth),
        ifd_index=ifd_index,
        ppi=to_ppi(x_resolution, y_resolution, get_tag("ResolutionUnit", 2)),
        orientation=int(get_tag("Orientation", 1)),
        icc_profile=get_tag("InterColorProfile"),
        colour_space=_COLOUR_SPACE_BY_PHOTOMETRIC.get(page.photometric),
        is_compressed_tiff=page.compression != tifffile.COMPRESSION.NONE,
        is_planar=page.planarconfig == 2,
        is_premultiplied=1 in page.extrasamples,
    )


def _read_pillow_header(driver: str, path: Path, file: BinaryIO) -> Header:
    with _pillow_limit_lock:  # Nothing is decoded, and MAX_IMAGE_PIXELS is below MAX_MEGAPIXELS.
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = _PILLOW_READERS[driver](file)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
    if getattr(image, "is_animated", False):
        raise UnsupportedFormatError("the file is animated; save one file per sheet.", path=path)
    is_fully_buffered = driver in ("WEBP", "BMP") or image.info.get("progressive")
    # A progressive JPEG needs two bytes per DCT coefficient.
    pixel_bytes = len(image.getbands()) * (2 if driver == "JPEG" else 1)
    exif = Image.Exif()
    exif.load(image.info.get("exif", b""))
    x_resolution, y_resolution = image.info.get("dpi", (0, 0))
    cmyk_encoding = "ycck" if image.info.get("adobe_transform") == 2 else "inverted-cmyk"
    return Header(
        driver,
        (image.height, image.width),
        ppi=to_ppi(x_resolution, y_resolution, 2),
        orientation=int(exif.get(ExifTags.Base.Orientation, 1)),
        icc_profile=image.info.get("icc_profile"),
        colour_space=cmyk_encoding if image.mode == "CMYK" else None,
        buffer_bytes=image.width * image.height * pixel_bytes if is_fully_buffered else 0,
    )


def _read_jp2_profile(file: BinaryIO) -> bytes | None:
    """Return the ICC profile of the `colr` box, which neither GDAL nor Pillow reads."""
    while True:
        box_length, box_type = struct.unpack(">I4s", file.read(8))
        if box_type == b"jp2c" or box_length < 8:
            return None
        if box_type == b"colr":
            content = file.read(box_length - 8)
            return content[3:] if content[0] in (2, 3) else None
        if box_type != b"jp2h":  # The `jp2h` superbox contains `colr`.
            file.seek(box_length - 8, 1)
