"""The test image, and functions that write and read test files."""

import json

import numpy as np
import tifffile

from mapsam_runtime.sheets.factory import open_sheet
from tests.helpers import draw_sheet, write_raster

PIXELS = draw_sheet(600, 333)[0]
PIXELS_UINT16 = PIXELS.astype(np.uint16) * 257
OPAQUE_ALPHA = np.full(PIXELS.shape[:2], 255, np.uint8)


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **{"photometric": "rgb"} | options)
    return path


def write_tiff_pages(path, pages):
    for page in pages:
        tifffile.imwrite(path, page, append=True, metadata=None)
    return path


def write_jpeg2000(path, pixels, **options):
    options |= {"reversible": True, "quality": 100, "codec": "jp2"}
    return write_raster(path, pixels, "JP2OpenJPEG", **options)


def read_valid_mask(path):
    masks = [
        np.ones(strip.pixels.shape[:2], bool) if strip.valid_mask is None else strip.valid_mask
        for strip in open_sheet(path).read_strips()
    ]
    return np.concatenate(masks)


def read_valid_pixel_count(result):
    return json.loads(result.record.read_text())["pixels"]["examined"]  # A stored key


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()
