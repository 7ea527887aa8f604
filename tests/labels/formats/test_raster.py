"""Mask encodings, multi-class masks, and masks that are rejected as implausible."""

import numpy as np
import pyogrio
import pytest
import shapely
import tifffile
from affine import Affine
from numpy.testing import assert_array_equal
from PIL import Image, ImageColor, ImageFilter
from scipy import ndimage

import mapsam_edge
from mapsam_runtime.errors import InputError
from tests.helpers import GEOTRANSFORM, compute_iou, draw_sheet, write_raster
from tests.labels.label_helpers import load_foreground, load_samples, save_image, write_dataset

PIXELS, BLOB_MASK = draw_sheet(200, 300)
LINE_IDS = np.zeros(BLOB_MASK.shape, np.uint8)  # Classes 1 to 5, each one pixel wide
for class_index in range(1, 6):
    LINE_IDS[30 * class_index, 10:290] = class_index
PALETTE = np.uint8(
    [(0, 0, 0), (204, 0, 0), (77, 255, 0), (0, 0, 255), (255, 255, 0), (255, 0, 255)]
)
CLASS_NAMES = dict(enumerate(["path", "main road", "track", "railway", "Straße"], 1))
INDEX_TABLE = "0 background\n" + "".join(f"{i} {name}\n" for i, name in CLASS_NAMES.items())
COLOUR_TABLE = "".join(f"#{bytes(PALETTE[i]).hex()} {name}\n" for i, name in CLASS_NAMES.items())


def build_palette_image(indices, palette=PALETTE):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(palette).tolist())
    return image


def build_mask(background_value, foreground_value, corner_value=None, dtype=np.uint8):
    """Return `BLOB_MASK` with the given values, and `corner_value` in the top-left 20 x 20 px."""
    mask = np.where(BLOB_MASK[..., None], foreground_value, background_value)
    if corner_value is not None:
        mask[:20, :20] = corner_value
    return mask.squeeze().astype(dtype)


RGB_MASK = Image.fromarray(build_mask((0, 0, 0), (255, 255, 255)))
BINARY_MASKS = {
    "one bit.png": BLOB_MASK,
    "uint8.tif": BLOB_MASK.astype(np.uint8),
    "uint16.png": BLOB_MASK.astype(np.uint16),
    "float32.tif": BLOB_MASK.astype(np.float32),
    "palette.png": build_palette_image(BLOB_MASK, [(68, 1, 84), (253, 231, 36)]),
    "red on black.PNG": build_mask((0, 0, 0), (128, 0, 0)),
    "red on white.png": build_mask((255, 255, 255), (255, 0, 0)),
    "blue on transparent.png": build_mask((255, 255, 255, 0), (0, 0, 255, 255)),
    "black on transparent.png": build_mask((0, 0, 0, 0), (0, 0, 0, 255)),
    "blurred.png": RGB_MASK.filter(ImageFilter.GaussianBlur(1.5)),
    "lossy.jpg": RGB_MASK,
}


@pytest.mark.parametrize("filename", BINARY_MASKS)
def test_raster_label_decodes_binary_encodings(tmp_path, filename):
    save_image(tmp_path / "images" / f"{filename[:-4]}.png", PIXELS)
    save_image(tmp_path / "masks" / filename, BINARY_MASKS[filename])
    (actual,) = load_samples(tmp_path)
    assert_array_equal(actual.pixels, PIXELS)
    assert compute_iou(actual.foreground, BLOB_MASK) > 0.99


@pytest.mark.parametrize(("background", "foreground"), [("white", "red"), ("black", "white")])
def test_uniform_mask_uses_colour_encoding_of_collection(tmp_path, background, foreground):
    mixed_mask = build_mask(ImageColor.getrgb(background), ImageColor.getrgb(foreground))
    uniform_masks = [Image.new("RGB", (300, 200), colour) for colour in (background, foreground)]
    samples = load_samples(write_dataset(tmp_path, PIXELS, *uniform_masks, mixed_mask))
    assert [sample.foreground.mean() for sample in samples] == [0, 1, BLOB_MASK.mean()]


def test_raster_label_treats_near_black_as_background(tmp_path):
    dark_mask = np.zeros(BLOB_MASK.shape, np.uint8)
    dark_mask[0], dark_mask[1] = 60, 20
    write_dataset(tmp_path, PIXELS, np.ones_like(dark_mask), build_mask(0, 255), dark_mask)
    assert [sample.foreground.mean() for sample in load_samples(tmp_path)] == [
        0,
        BLOB_MASK.mean(),
        0,
    ]


@pytest.mark.parametrize("mask", [LINE_IDS, np.dstack([LINE_IDS] * 3), LINE_IDS.astype(np.uint16)])
def test_indexed_mask_requires_class_selection(tmp_path, mask):
    with pytest.raises(InputError, match=r": 1, 2, 3, 4, 5; .*--class"):
        load_samples(write_dataset(tmp_path, PIXELS, mask))
    assert_array_equal(load_foreground(tmp_path, classes=["2", "4"]), np.isin(LINE_IDS, [2, 4]))


@pytest.mark.parametrize("mask", [PALETTE[LINE_IDS], build_palette_image(LINE_IDS)])
def test_colour_mask_preserves_one_pixel_lines(tmp_path, mask):
    with pytest.raises(InputError, match="#0000FF, #4DFF00, #CC0000, #FF00FF, #FFFF00;"):
        load_samples(write_dataset(tmp_path, PIXELS, mask))
    assert_array_equal(load_foreground(tmp_path, classes=["#4dff00"]), LINE_IDS == 2)


def test_colours_of_different_masks_are_separate_classes(tmp_path):
    with pytest.raises(InputError, match="#0000FF, #CC0000;"):
        load_samples(
            write_dataset(tmp_path, PIXELS, PALETTE[BLOB_MASK * 1], PALETTE[BLOB_MASK * 3])
        )


@pytest.mark.parametrize(
    ("mask", "class_table"),
    [
        (LINE_IDS, INDEX_TABLE),
        (
            LINE_IDS,
            "\ufeff# Comment\r\n\r\n" + INDEX_TABLE.replace("\n", " \r\n").replace("4 ", "4\t"),
        ),
        (build_palette_image(LINE_IDS), INDEX_TABLE),
        (PALETTE[LINE_IDS], COLOUR_TABLE),
    ],
    ids=["indices", "bom and crlf", "palette", "colours"],
)
def test_class_table_names_classes(tmp_path, mask, class_table):
    write_dataset(tmp_path, PIXELS, mask, class_table=class_table)
    assert_array_equal(load_foreground(tmp_path, "Railway"), LINE_IDS == 4)
    assert_array_equal(load_foreground(tmp_path, classes=["main road"]), LINE_IDS == 2)
    with pytest.raises(InputError, match=r"--class .*Straße, main road.*canal"):
        load_samples(tmp_path, classes=["canal"])
    (tmp_path / "classes.txt").write_text("".join(class_table.splitlines(True)[:-1]), "utf-8")
    with pytest.raises(InputError, match=r"0\.png: .*(\b5\b|#FF00FF).*classes\.txt"):
        load_samples(tmp_path, "railway")


@pytest.mark.parametrize("ignored_area", ["outline", "corner"])
def test_indexed_mask_treats_255_as_unlabelled(tmp_path, ignored_area):
    ignore_mask = ndimage.binary_dilation(BLOB_MASK, iterations=2) & ~BLOB_MASK
    if ignored_area == "corner":
        ignore_mask = np.zeros_like(BLOB_MASK)
        ignore_mask[:80, :100] = True
    masks = [np.where(ignore_mask, 255, values).astype(np.uint8) for values in (BLOB_MASK, 0)]
    blob_sample, empty_sample = load_samples(write_dataset(tmp_path, PIXELS, *masks))
    assert_array_equal(blob_sample.foreground, BLOB_MASK & ~ignore_mask)
    assert_array_equal(blob_sample.label_valid_mask, ~ignore_mask)
    assert not empty_sample.foreground.any()


def test_mask_collection_accepts_both_1_and_255_as_foreground(tmp_path):
    samples = load_samples(write_dataset(tmp_path, PIXELS, build_mask(0, 1), build_mask(0, 255)))
    assert_array_equal([sample.foreground for sample in samples], [BLOB_MASK, BLOB_MASK])


def test_raster_label_accepts_background_of_0_and_1(tmp_path):
    mask = np.where(BLOB_MASK, 255, np.arange(300) < 120).astype(np.uint8)
    assert_array_equal(load_foreground(write_dataset(tmp_path, PIXELS, mask)), BLOB_MASK)


def test_mostly_white_mask_requires_feature_colour(tmp_path):
    with pytest.raises(InputError, match=r"98%.*--feature-colour"):
        load_samples(write_dataset(tmp_path, PIXELS, LINE_IDS == 0))
    assert_array_equal(load_foreground(tmp_path, feature_colour="black"), LINE_IDS > 0)
    assert_array_equal(load_foreground(tmp_path, feature_colour="white"), LINE_IDS == 0)


def test_raster_label_rejects_shifted_georeferencing(tmp_path):
    sheet_path = write_raster(tmp_path / "a.tif", PIXELS, crs="EPSG:21781", transform=GEOTRANSFORM)
    for offset in (0, 40):
        profile = {"crs": "EPSG:21781", "transform": GEOTRANSFORM @ Affine.translation(offset, 0)}
        write_raster(tmp_path / f"{offset}.tif", build_mask(0, 255), **profile)
    assert_array_equal(load_foreground(sheet_path, labels=tmp_path / "0.tif"), BLOB_MASK)
    with pytest.raises(InputError, match=r"40\.tif: .*40 px"):
        load_samples(sheet_path, labels=tmp_path / "40.tif")


def test_image_is_not_paired_with_itself(tmp_path):
    image_path = save_image(tmp_path / "tiles/a.png", BLOB_MASK)
    with pytest.raises(InputError, match=r"a\.png: .*no label"):
        load_samples(image_path.parent, labels=image_path.parent)
    with pytest.raises(InputError, match=r"copy\.png: .*copy_mask\.png"):
        load_samples(image_path, labels=save_image(tmp_path / "copy.png", BLOB_MASK))
    save_image(image_path, PIXELS)
    save_image(tmp_path / "tiles/a_mask.png", BLOB_MASK)
    for labels in (None, image_path.parent):
        assert_array_equal(load_foreground(image_path.parent, labels=labels), BLOB_MASK)


def test_raster_label_rejects_continuous_tone_image(tmp_path):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(128, 400, BLOB_MASK.shape), 2)
    with pytest.raises(InputError, match=r"0\.png: .*too many colours"):
        load_samples(write_dataset(tmp_path, PIXELS, noise.clip(0, 255).astype(np.uint8)))


@pytest.mark.parametrize("encoding", ["min-is-white", "jpeg", "noisy background", "png"])
def test_vectorise_decodes_the_same_encodings_as_training(tmp_path, encoding):
    mask, path = build_mask(0, 255), tmp_path / ("mask.png" if encoding == "png" else "mask.tif")
    if encoding == "min-is-white":
        tifffile.imwrite(path, ~BLOB_MASK, photometric="miniswhite")
    elif encoding == "jpeg":
        write_raster(path, mask, compress="jpeg")
    else:
        save_image(path, mask if encoding == "png" else np.maximum(mask, np.arange(300) < 120))
    polygons = shapely.from_wkb(pyogrio.raw.read(mapsam_edge.vectorise(path, "polygons"))[2])
    assert len(polygons) == ndimage.label(BLOB_MASK)[1]
    assert shapely.area(polygons).sum() == pytest.approx(BLOB_MASK.sum(), rel=0.02)


@pytest.mark.parametrize(
    ("mask", "profile"),
    [
        (build_mask(0, 255), {"nodata": 255}),
        (build_mask(255, 1), {"nodata": 255}),
        (build_mask((235, 225, 200), (200, 30, 30)), {}),
        (build_mask((255, 255, 255), (0, 0, 50)), {}),
    ],
)
def test_nodata_tag_and_light_background_do_not_invert_mask(tmp_path, mask, profile):
    mask_path = write_raster(tmp_path / "mask.tif", mask, **profile)
    actual = load_foreground(save_image(tmp_path / "a.png", PIXELS), labels=mask_path)
    assert_array_equal(actual, BLOB_MASK)


@pytest.mark.parametrize("mask", [build_mask(0, 1, 100), build_mask(0, 5111, 5112, np.uint16)])
def test_raster_label_does_not_merge_distinct_values(tmp_path, mask):
    with pytest.raises(InputError, match=r"0\.png: .*\bclass"):
        load_samples(write_dataset(tmp_path, PIXELS, mask))


@pytest.mark.parametrize("nodata", [-9999, np.nan])
def test_float_mask_treats_nodata_as_unlabelled(tmp_path, nodata):
    mask = np.where(np.arange(300) < 30, nodata, BLOB_MASK).astype(np.float32)
    mask_path = write_raster(tmp_path / "mask.tif", mask, nodata=nodata)
    actual = load_foreground(save_image(tmp_path / "a.png", PIXELS), labels=mask_path)
    assert_array_equal(actual, BLOB_MASK[:, 30:])


@pytest.mark.parametrize("opacity", [255, 80])
def test_alpha_mask_is_thresholded_at_half_opacity(tmp_path, opacity):
    alpha = ndimage.gaussian_filter(BLOB_MASK * float(opacity), 1.5).round()
    mask = np.dstack([np.full((*BLOB_MASK.shape, 3), (255, 0, 0)), alpha]).astype(np.uint8)
    actual = load_foreground(write_dataset(tmp_path, PIXELS, mask))
    assert actual.sum() == pytest.approx(BLOB_MASK.sum(), rel=0.02)


def test_line_width_dilates_only_thin_lines(tmp_path):
    mask = np.zeros(BLOB_MASK.shape, bool)
    mask[20] = mask[60:120, 50:150] = True
    expected = mask.copy()
    expected[18:23] = True
    actual = load_foreground(write_dataset(tmp_path, PIXELS, mask), line_width=5)
    assert_array_equal(actual, expected)
