import struct
from functools import partial

import numpy as np
import pytest
from PIL import Image

from mapsam_runtime.errors import SheetError
from tests.fakes import icc_profiles
from tests.helpers import compute_iou, read_mask, read_pixels, write_raster
from tests.runtime.sheets.helpers import (
    PIXELS,
    PIXELS_UINT16,
    compute_mean_error,
    write_jpeg2000,
    write_tiff,
)

CMYK_SAMPLES, CMYK_PROFILE = icc_profiles.to_permuted_cmyk(PIXELS)
PROPHOTO_VALUES, PROPHOTO_PROFILE = icc_profiles.to_rgb_space(PIXELS, "prophoto")
PROPHOTO_PIXELS = (PROPHOTO_VALUES * 255).round().astype(np.uint8)


def write_profiled_tiff(path, space_name):
    values, icc_profile = icc_profiles.to_rgb_space(PIXELS, space_name)
    write_tiff(path, (values * 65535).round().astype(np.uint16), iccprofile=icc_profile)


def write_prophoto_image(path, **options):
    Image.fromarray(PROPHOTO_PIXELS).save(path, icc_profile=PROPHOTO_PROFILE, **options)


def write_prophoto_jpeg2000(path):
    """Replace the 15-byte `colr` box, and update the length of the enclosing `jp2h` box."""
    content = bytearray(write_jpeg2000(path, PROPHOTO_PIXELS).read_bytes())
    header_offset, colour_offset = content.index(b"jp2h") - 4, content.index(b"colr") - 4
    colour_box = struct.pack(">I", 11 + len(PROPHOTO_PROFILE)) + b"colr\2\0\0" + PROPHOTO_PROFILE
    (header_length,) = struct.unpack_from(">I", content, header_offset)
    struct.pack_into(">I", content, header_offset, header_length + len(colour_box) - 15)
    content[colour_offset : colour_offset + 15] = colour_box
    path.write_bytes(content)


def write_lab_tiff(path, bit_depth):
    channel_scales = [(2**bit_depth - 1) / 100, 2 ** (bit_depth - 8), 2 ** (bit_depth - 8)]
    samples = (icc_profiles.to_lab(PIXELS) * channel_scales).round().astype(int)
    write_tiff(path, samples.astype(f"uint{bit_depth}"), photometric="cielab")


def write_cmyk_jpeg(path):
    image = Image.frombytes("CMYK", PIXELS.shape[1::-1], CMYK_SAMPLES.tobytes())
    image.save(path, "JPEG", quality=100, icc_profile=CMYK_PROFILE)


WRITERS = {
    **{name: partial(write_profiled_tiff, space_name=name) for name in icc_profiles.PRIMARIES},
    "ProPhoto PNG": partial(write_prophoto_image, format="PNG"),
    "ProPhoto JPEG": partial(
        write_prophoto_image, format="JPEG", quality=100, subsampling=0, progressive=True
    ),
    "ProPhoto JPEG 2000": write_prophoto_jpeg2000,
    "Lab": partial(write_lab_tiff, bit_depth=8),
    "16-bit Lab": partial(write_lab_tiff, bit_depth=16),
    "CMYK TIFF": partial(
        write_tiff, pixels=CMYK_SAMPLES, photometric="separated", iccprofile=CMYK_PROFILE
    ),
    "CMYK JPEG": write_cmyk_jpeg,
}


@pytest.mark.parametrize("encoding", WRITERS)
def test_converter_maps_colour_space_to_srgb(red_segmenter, expected_mask, tmp_path, encoding):
    WRITERS[encoding](path := tmp_path / "a.tif")
    assert compute_mean_error(read_pixels(path), PIXELS) < 1.5
    actual_mask = read_mask(red_segmenter.segment(path, tmp_path / "out").mask)
    assert compute_iou(actual_mask, expected_mask) >= 0.95


def test_converter_expands_greyscale_palette_and_bilevel(tmp_path):
    grey, grey_uint16, path = PIXELS[..., 1], PIXELS_UINT16[..., 1], tmp_path / "a.tif"
    bilevel, palette_image = (grey > 128) * 255, Image.fromarray(PIXELS).quantize(64)
    palette_pixels = np.asarray(palette_image.convert("RGB"))
    for write_image, expected in [
        (partial(write_tiff, pixels=grey, photometric="minisblack"), grey),
        (partial(write_tiff, pixels=255 - grey, photometric="miniswhite"), grey),
        (partial(write_tiff, pixels=65535 - grey_uint16, photometric="miniswhite"), grey),
        (partial(write_tiff, pixels=grey <= 128, photometric="miniswhite"), bilevel),
        (partial(write_raster, pixels=grey >> 4, nbits=4), (grey >> 4) * 17),
        (partial(Image.fromarray(grey > 128).save, format="PNG"), bilevel),
        (partial(palette_image.save, format="PNG"), palette_pixels),
        (partial(palette_image.save, format="TIFF"), palette_pixels),
    ]:
        write_image(path)
        expected_rgb = np.broadcast_to(np.atleast_3d(expected), PIXELS.shape)
        np.testing.assert_array_equal(read_pixels(path), expected_rgb)


def test_converter_rejects_corrupt_icc_profile(tmp_path):
    path = write_tiff(tmp_path / "a.tif", PIXELS, iccprofile=b"not a profile")
    with pytest.raises(SheetError, match="ICC profile") as exc_info:
        read_pixels(path)
    assert exc_info.value.path == str(path)
