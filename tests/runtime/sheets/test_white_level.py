import numpy as np
import pytest

from mapsam_runtime.errors import SheetError
from tests.helpers import read_mask, read_pixels, write_raster
from tests.runtime.sheets.helpers import PIXELS, PIXELS_UINT16, write_tiff


@pytest.mark.parametrize(
    ("samples", "white_level"),
    [
        (PIXELS_UINT16 >> 4, 4095),
        (PIXELS_UINT16 >> 2, 16383),
        (PIXELS_UINT16.astype(np.float32), 65535),
        ((PIXELS_UINT16 >> 1).astype(np.int16), 32767),
    ],
)
def test_ambiguous_range_requires_white_level(
    red_segmenter, expected_mask, tmp_path, samples, white_level
):
    path = write_tiff(tmp_path / "a.tif", samples)
    with pytest.raises(SheetError, match="--white-level"):
        red_segmenter.segment(path, tmp_path / "out")
    result = red_segmenter.segment(path, tmp_path / "out", white_level=white_level)
    np.testing.assert_array_equal(read_mask(result.mask), expected_mask)


@pytest.mark.parametrize("samples", [PIXELS, PIXELS_UINT16])
def test_unambiguous_range_ignores_white_level(red_segmenter, tmp_path, samples):
    path = write_tiff(tmp_path / "a.tif", samples)
    np.testing.assert_array_equal(read_pixels(path, white_level=4095), PIXELS)
    red_segmenter.segment(path, tmp_path / "out")
    assert red_segmenter.segment(path, tmp_path / "out", white_level=4095).status == "skipped"


@pytest.mark.parametrize(
    ("region", "value"), [(np.s_[5, 5], 65535), (np.s_[:375], 65535), (np.s_[:30, :60], 30000)]
)
def test_12_bit_data_is_detected_despite_outliers(tmp_path, region, value):
    samples, expected = (PIXELS * (4095 / 255)).round().astype(np.uint16), PIXELS.copy()
    samples[region], expected[region] = value, 255
    path = write_raster(tmp_path / "a.tif", samples)
    with pytest.raises(SheetError, match="--white-level"):
        read_pixels(path)
    np.testing.assert_array_equal(read_pixels(path, white_level=4095), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int32", "uint16", "uint32"])
def test_8_bit_range_is_detected_in_any_dtype(tmp_path, dtype):
    samples = PIXELS.astype(dtype)
    samples[0, 0] = 30_000
    actual = read_pixels(write_raster(tmp_path / "a.tif", samples))
    np.testing.assert_array_equal(actual[1:], PIXELS[1:])
