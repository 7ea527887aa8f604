import struct
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from mapsam_runtime.errors import TooLargeError
from mapsam_runtime.sheets.factory import open_sheet
from tests.helpers import read_pixels
from tests.runtime.sheets.helpers import OPAQUE_ALPHA, PIXELS, write_tiff

PEAK_MEMORY_SCRIPT = """
import sys
from mapsam_runtime.errors import TooLargeError
from mapsam_runtime.sheets.factory import open_sheet
for path in sys.argv[1:]:
    try:
        next(open_sheet(path).read_strips())
    except TooLargeError as error:
        print(error.path)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_decoder_unpremultiplies_alpha(tmp_path):
    premultiplied_pixels = (PIXELS * (128 / 255)).round().astype(np.uint8)
    samples = np.dstack([premultiplied_pixels, np.full_like(OPAQUE_ALPHA, 128)])
    path = write_tiff(tmp_path / "a.tif", samples, extrasamples=["assocalpha"])
    assert np.abs(read_pixels(path).astype(int) - PIXELS).max() <= 1


def test_sheet_above_megapixel_limit_is_rejected(red_segmenter, tmp_path):
    profile = {"tiled": True, "sparse_ok": True, "blockxsize": 4096, "blockysize": 4096}
    path = tmp_path / "a.tif"
    rasterio.open(path, "w", "GTiff", 80_000, 80_000, 3, dtype="uint8", **profile).close()
    with pytest.raises(TooLargeError, match="5,000 megapixels"):
        red_segmenter.segment(path, tmp_path / "out")


def write_oversized_tiff(path, tag_names, **layout_options):
    write_tiff(path, np.zeros((64, 64, 3), np.uint16), compression="zlib", **layout_options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag_name in tag_names:
            tiff.pages[0].tags[tag_name].overwrite(16_384)


def test_decoder_rejects_decompression_bomb_before_allocating(tmp_path):
    paths = [tmp_path / name for name in ("tiles.tif", "strip.tif", "progressive.jpg")]
    tiled_path, strip_path, jpeg_path = paths
    write_oversized_tiff(tiled_path, ["TileWidth", "TileLength"], tile=(64, 64))
    write_oversized_tiff(strip_path, ["ImageWidth", "ImageLength", "RowsPerStrip"], rowsperstrip=64)
    Image.new("RGB", (64, 64)).save(jpeg_path, progressive=True)
    actual_size, declared_size = struct.pack(">HH", 64, 64), struct.pack(">HH", 30_000, 30_000)
    jpeg_path.write_bytes(jpeg_path.read_bytes().replace(actual_size, declared_size, 1))
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *paths], text=True)
    *rejected_paths, peak_kilobytes = output.splitlines()
    assert rejected_paths == list(map(str, paths))
    assert int(peak_kilobytes) < 500_000


def test_decoder_reads_progressive_jpeg_above_gdal_memory_limit(tmp_path):
    Image.new("L", (17_000, 17_000), 200).save(tmp_path / "a.jpg", progressive=True)
    assert (next(open_sheet(tmp_path / "a.jpg").read_strips()).pixels == 200).all()
