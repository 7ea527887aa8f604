import numpy as np
import pytest
import rasterio
from rasterio.features import rasterize
from scipy import ndimage
from shapely import Polygon

from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import Window
from tests.helpers import draw_sheet, read_pixels, write_raster
from tests.runtime.sheets.helpers import read_valid_mask

PIXELS = draw_sheet(400, 500)[0]
PIXELS[::9] = PIXELS[:, ::13] = PIXELS[150:220, 200:270] = 0  # Lines to the border, and a block
FOOTPRINT = rasterize([Polygon([(60, 0), (500, 50), (440, 400), (0, 350)])], (400, 500)) > 0


@pytest.mark.parametrize(
    "variant", ["colour", "bilevel foreground", "bilevel background", "palette"]
)
def test_map_content_with_nodata_value_is_valid(tmp_path, variant):
    pixels = PIXELS if variant == "colour" else (PIXELS[..., 0] > 0) * np.uint8(255)
    if variant == "bilevel background":
        pixels[:100, :150] = 255  # A blank region at the border
    path = write_raster(tmp_path / "a.tif", pixels, nodata=255 if "background" in variant else 0)
    if variant == "palette":
        with rasterio.open(path, "r+") as dataset:
            dataset.write_colormap(1, {0: (0, 0, 0, 255), 255: (255, 255, 255, 255)})
    expected = np.broadcast_to(np.atleast_3d(pixels), PIXELS.shape)
    np.testing.assert_array_equal(read_pixels(path), expected)
    assert read_valid_mask(path).all()


@pytest.mark.parametrize("nodata", [0, 255])
def test_collar_is_invalid_and_enclosed_nodata_pixels_are_valid(tmp_path, nodata):
    pixels = np.where(FOOTPRINT[..., None], PIXELS, np.uint8(nodata))
    path = write_raster(tmp_path / "a.tif", pixels, nodata=nodata)
    valid_mask = read_valid_mask(path)
    assert valid_mask[~FOOTPRINT].mean() < 0.01
    assert valid_mask[ndimage.binary_erosion(FOOTPRINT, iterations=30)].all()
    (strip,) = open_sheet(path).read_windows([Window(3, 5, 200, 100)])
    np.testing.assert_array_equal(strip.valid_mask, valid_mask[3:203, 5:105])


def test_negative_nodata_value_is_invalid_everywhere(tmp_path):
    samples = PIXELS.astype(np.float32)
    samples[200, 300] = -9999
    valid_mask = read_valid_mask(write_raster(tmp_path / "a.tif", samples, nodata=-9999))
    assert np.argwhere(~valid_mask).tolist() == [[200, 300]]
