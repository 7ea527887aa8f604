"""Every supported encoding produces the same pixels and mask as an 8-bit sRGB TIFF."""

import io
from functools import partial

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from PIL import ExifTags, Image, ImageCms, ImageOps
from rasterio.enums import ColorInterp

from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.factory import create_source, open_sheet
from mapsam_runtime.sheets.file_source import CorruptImageError
from mapsam_runtime.sheets.header import UnsupportedFormatError
from mapsam_runtime.sheets.source import Window
from tests.helpers import (
    compute_iou,
    draw_sheet,
    list_files,
    read_mask,
    read_pixels,
    run_cli,
    write_raster,
)
from tests.runtime.sheets.helpers import (
    OPAQUE_ALPHA,
    PIXELS,
    PIXELS_UINT16,
    compute_mean_error,
    read_valid_mask,
    read_valid_pixel_count,
    write_jpeg2000,
    write_tiff,
    write_tiff_pages,
)

RGBA_PIXELS, ZERO_BAND = np.dstack([PIXELS, OPAQUE_ALPHA]), 0 * OPAQUE_ALPHA
THUMBNAIL = PIXELS[::6, ::6]


def write_bgr_tiff(path):
    write_raster(path, PIXELS[..., ::-1], photometric="minisblack")
    with rasterio.open(path, "r+") as dataset:
        dataset.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]


LOSSLESS_WRITERS = {
    "big-endian 16-bit": partial(write_tiff, pixels=PIXELS_UINT16, byteorder=">"),
    "BigTIFF": partial(write_tiff, pixels=PIXELS, bigtiff=True),
    "one strip": partial(write_tiff, pixels=PIXELS, rowsperstrip=600, compression="zlib"),
    "one 16-bit strip": partial(
        write_tiff, pixels=PIXELS_UINT16, rowsperstrip=600, compression="zlib"
    ),
    "unaligned strips": partial(write_tiff, pixels=PIXELS, rowsperstrip=101),
    "planar": partial(write_tiff, pixels=PIXELS.transpose(2, 0, 1), planarconfig="separate"),
    "large tiles": partial(write_tiff, pixels=PIXELS, tile=(400, 48)),
    "float": partial(write_tiff, pixels=(PIXELS / 255).astype(np.float32)),
    "alpha": partial(write_tiff, pixels=RGBA_PIXELS, extrasamples=["unassalpha"]),
    "infrared": partial(
        write_tiff, pixels=np.dstack([PIXELS, ZERO_BAND]), extrasamples=["unspecified"]
    ),
    "thumbnail last": partial(write_tiff_pages, pages=[PIXELS, THUMBNAIL]),
    "thumbnail first": partial(write_tiff_pages, pages=[THUMBNAIL, PIXELS]),
    "BGR": write_bgr_tiff,
    "12-bit": partial(write_raster, pixels=PIXELS_UINT16 >> 4, nbits=12, photometric="rgb"),
    "LZW": partial(write_raster, pixels=PIXELS, compress="lzw"),
    "PackBits": partial(write_raster, pixels=PIXELS, compress="packbits"),
    "Zstandard": partial(write_raster, pixels=PIXELS, compress="zstd"),
    "PNG": partial(write_raster, pixels=PIXELS, driver="PNG"),
    "16-bit PNG": partial(write_raster, pixels=PIXELS_UINT16, driver="PNG"),
    "JPEG 2000": partial(write_jpeg2000, pixels=PIXELS),
    "16-bit JPEG 2000": partial(
        write_jpeg2000, pixels=PIXELS_UINT16, blockxsize=128, blockysize=128
    ),
    "CMYK without a profile": partial(
        write_tiff, pixels=np.dstack([255 - PIXELS, ZERO_BAND]), photometric="separated"
    ),
}
JPEG_WRITERS = {
    "JPEG": partial(write_raster, pixels=PIXELS, driver="JPEG"),
    "progressive JPEG": partial(
        Image.fromarray(PIXELS).save, format="JPEG", quality=100, subsampling=0, progressive=True
    ),
}


@pytest.mark.parametrize("encoding", LOSSLESS_WRITERS)
def test_image_file_reads_lossless_encoding(red_segmenter, expected_mask, tmp_path, encoding):
    path = tmp_path / "Blatt 7 Zürich v1.2 #3 [a].TIF"  # The suffix does not select the format.
    LOSSLESS_WRITERS[encoding](path)
    np.testing.assert_array_equal(read_pixels(path), PIXELS)
    result = red_segmenter.segment(path, tmp_path / "out")
    np.testing.assert_array_equal(read_mask(result.mask), expected_mask)
    assert not result.further_pages


@pytest.mark.parametrize("file_name", ["a.bmp", "a.gif", "a.webp"])
def test_image_file_reads_pillow_format_unless_truncated(tmp_path, file_name):
    path = tmp_path / file_name
    Image.fromarray(PIXELS).save(path, lossless=True)
    np.testing.assert_array_equal(read_pixels(path), Image.open(path).convert("RGB"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(CorruptImageError):
        read_pixels(path)


@pytest.mark.parametrize("size_fraction", [0.001, 0.5, 0.98])
@pytest.mark.parametrize(
    "encoding", ["LZW", "unaligned strips", "one strip", "PNG", "JPEG 2000", *JPEG_WRITERS]
)
def test_truncated_file_produces_no_output(red_segmenter, tmp_path, encoding, size_fraction, capfd):
    path = tmp_path / "truncated.tif"
    (LOSSLESS_WRITERS | JPEG_WRITERS)[encoding](path)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(CorruptImageError) as exc_info:
        red_segmenter.segment(path, tmp_path / "out")
    assert exc_info.value.path == str(path)
    assert not list_files(tmp_path / "out")
    assert not capfd.readouterr().err


@pytest.mark.parametrize("side_length", [200, 700])
def test_truncated_png_is_rejected_at_any_size(tmp_path, side_length):
    Image.fromarray(draw_sheet(side_length, side_length)[0]).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(CorruptImageError):
        read_pixels(path)


@pytest.mark.parametrize("encoding", ["alpha", "nodata", "nan", "mask band"])
def test_invalid_pixels_are_excluded(red_segmenter, expected_mask, tmp_path, encoding):
    valid_mask, path = np.ones(expected_mask.shape, bool), tmp_path / "a.tif"
    valid_mask[100:420, :200] = False
    if encoding == "alpha":
        alpha = OPAQUE_ALPHA * valid_mask
        write_tiff(path, np.dstack([PIXELS, alpha]), extrasamples=["unassalpha"])
    elif encoding == "nan":
        write_tiff(path, np.where(valid_mask[..., None], PIXELS / 255, np.nan).astype(np.float32))
    elif encoding == "nodata":
        write_raster(path, PIXELS * valid_mask[..., None], nodata=0)
    else:
        with rasterio.open(write_raster(path, PIXELS * valid_mask[..., None]), "r+") as dataset:
            dataset.write_mask(valid_mask)
    result = red_segmenter.segment(path, tmp_path / "out")
    with rasterio.open(result.mask) as mask:
        np.testing.assert_array_equal(mask.read_masks(1) > 0, valid_mask)
        assert not mask.read(1)[~valid_mask].any()
    assert compute_iou(read_mask(result.mask), expected_mask & valid_mask) > 0.99
    assert read_valid_pixel_count(result) == valid_mask.sum()


TRANSPOSE_BY_TAG = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("tag_value", TRANSPOSE_BY_TAG)
@pytest.mark.parametrize("image_format", ["TIFF", "PNG"])
def test_mask_keeps_orientation_tag(
    red_segmenter, expected_mask, tmp_path, tag_value, image_format
):
    exif, transpose, path = Image.Exif(), TRANSPOSE_BY_TAG[tag_value], tmp_path / "a.tif"
    exif[ExifTags.Base.Orientation] = tag_value
    Image.fromarray(PIXELS).transpose(transpose).save(path, image_format, exif=exif)
    result = red_segmenter.segment(path, tmp_path / "out")
    # A GIS ignores the tag in both files, and an image viewer applies it to both.
    expected_stored_mask = np.asarray(Image.fromarray(expected_mask).transpose(transpose))
    assert compute_iou(read_mask(result.mask), expected_stored_mask) > 0.9999
    oriented_mask = np.asarray(ImageOps.exif_transpose(Image.open(result.mask))) > 0
    assert compute_iou(oriented_mask, expected_mask) > 0.9999
    assert Image.open(result.preview).size == (333, 600)


def test_each_page_has_separate_results(red_segmenter, expected_mask, tmp_path):
    path = write_tiff_pages(tmp_path / "a.tif", [PIXELS[::-1], PIXELS[::8, ::8], PIXELS])
    (page_2_result,) = red_segmenter.segment(path, tmp_path / "out").further_pages
    assert page_2_result.mask.name == "a.tif.page2.red.mask.tif"
    np.testing.assert_array_equal(read_mask(page_2_result.mask), expected_mask)


@pytest.mark.parametrize("downsample_factor", range(2, 7))
def test_only_downsampled_copy_is_skipped_as_thumbnail(tmp_path, downsample_factor):
    pixels = draw_sheet(400, 500)[0]
    thumbnail = np.asarray(Image.fromarray(pixels).reduce(downsample_factor))
    small_map = draw_sheet(*thumbnail.shape[:2], seed=downsample_factor - 1)[0]
    path = write_tiff_pages(tmp_path / "a.tif", [pixels, thumbnail, small_map])
    assert create_source(path).page_count == 2
    np.testing.assert_array_equal(next(open_sheet(path, 2).read_strips()).pixels, small_map)


@pytest.mark.parametrize("file_name", ["a.tif", "a.png", "a.jp2", "a.pdf"])
def test_read_windows_downsamples(tmp_path, file_name):
    pixels = draw_sheet(400, 500)[0]
    Image.fromarray(pixels).save(
        tmp_path / file_name, **{"quality": 100} if file_name == "a.pdf" else {}
    )
    sheet = open_sheet(tmp_path / file_name)
    for downsample_factor in (1, 2, 4):
        (actual,) = sheet.read_windows([Window(40, 80, 200, 320)], downsample_factor)
        expected = Image.fromarray(pixels[40:240, 80:400]).reduce(downsample_factor)
        # JPEG 2000's resolution levels are shifted up and left by a fraction of a pixel.
        assert compute_mean_error(actual.pixels, expected) < (10 if file_name == "a.jp2" else 5)


def test_vrt_is_rejected_as_sheet_and_as_sidecar(red_segmenter, tmp_path):
    sheet_path, vrt_path = write_raster(tmp_path / "a.tif", PIXELS), tmp_path / "vrt.tif"
    rasterio.shutil.copy(sheet_path, vrt_path, driver="VRT")
    with pytest.raises(UnsupportedFormatError, match=r"vrt\.tif"):
        red_segmenter.segment(vrt_path, tmp_path / "out")
    vrt_path.rename(tmp_path / "a.tif.msk")
    with pytest.raises(UnsupportedFormatError, match=r"a\.tif\.msk"):
        red_segmenter.segment(sheet_path, tmp_path / "out")


def test_animation_is_rejected(red_segmenter, tmp_path):
    frames = [Image.fromarray(PIXELS[:64]), Image.fromarray(PIXELS[64:128])]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    with pytest.raises(UnsupportedFormatError, match=r"a\.gif"):
        red_segmenter.segment(tmp_path / "a.gif", tmp_path / "out")


def test_infer_lists_every_excluded_file_that_may_be_a_scan(red_bundle, tmp_path):
    format_by_name = {
        "a.jfif": "JPEG",
        "b.jpe": "JPEG",
        "c.001": "TIFF",
        "1890.north.mask.tif": "TIFF",
    }
    for file_name, image_format in format_by_name.items():
        Image.fromarray(PIXELS[:64, :64]).save(tmp_path / file_name, image_format)
    for file_name in ("d.vrt", "e.KMZ", "f.ecw", "g.sid", "notes.txt", "Thumbs.db"):
        (tmp_path / file_name).write_text("not an image")
    for expected_counts in ("2 done, 0 skipped", "0 done, 2 skipped"):
        process = run_cli("infer", "--engine", red_bundle, tmp_path, "-o", tmp_path)
        assert (process.returncode, process.stderr) == (0, "")
        summary = process.stdout.split(f"{expected_counts}, 0 failed, 6 left out\n")[1]
        for expected in ("c.001", "1890", "d.vrt", "e.KMZ", "f.ecw", "g.sid: MrSID"):
            assert expected in summary


def test_geographic_sheet_is_resampled_to_square_pixels(red_segmenter, tmp_path):
    pixels, expected = draw_sheet(400, 500)
    transform, path = Affine(1e-4, 0, 9, 0, -1e-4, 60), tmp_path / "a.tif"
    write_raster(path, pixels, crs="EPSG:4326", transform=transform)
    result = red_segmenter.segment(path, tmp_path / "out")
    assert result.scale["y"] / result.scale["x"] == pytest.approx(2, rel=0.01)
    assert compute_iou(read_mask(result.mask), expected) > 0.85
    write_raster(path, pixels, crs="EPSG:4326", transform=transform @ Affine.scale(2, 1))
    assert red_segmenter.segment(path, tmp_path / "out").scale["x"] == 1


AMBIGUOUS_RANGE_FILES = {"RGBA.uint16.tif", "16bit.cropped.jp2", "float_raster_with_nodata.tif"}


def read_reference_pixels(path):
    if path.name in ("all-nodata.tif", "minisblack-2c-8b-alpha.tiff", "12bit.cropped.tif"):
        with rasterio.open(path) as dataset:
            bands = dataset.read()
        if "alpha" in path.name:  # The alpha is premultiplied.
            return (255.0 * bands[0] / bands[1].clip(1)).clip(max=255)[..., None]
        white_level = 4095 if "12bit" in path.name else np.iinfo(bands.dtype).max
        return bands[: 3 if len(bands) > 2 else 1].transpose(1, 2, 0) * (255 / white_level)
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I;16"):
        return np.asarray(image)[..., None] / 257
    if icc_profile := image.info.get("icc_profile"):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb, outputMode="RGB")
    return np.asarray(image.convert("RGB"))


def test_sample_files_match_reference_readers(data_directory):
    suffixes = (".tif", ".tiff", ".jp2", ".jpg")
    paths = [path for path in (data_directory / "formats").glob("*/*") if path.suffix in suffixes]
    assert len(paths) > 20
    for path in paths:
        if path.name in AMBIGUOUS_RANGE_FILES:
            with pytest.raises(SheetError, match="--white-level"):
                read_pixels(path)
            continue
        orientation = open_sheet(path).orientation
        actual = orientation.to_oriented(read_pixels(path)).astype(int)
        valid_mask = orientation.to_oriented(read_valid_mask(path))
        pixel_errors = np.abs(actual - read_reference_pixels(path))[valid_mask]
        assert not pixel_errors.size or pixel_errors.mean() < 2, path.name
