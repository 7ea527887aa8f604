import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from PIL import Image

from mapsam_runtime.errors import SheetError
from tests.helpers import GEOTRANSFORM, compute_iou, draw_sheet, read_mask, write_raster

PIXELS, FOREGROUND = draw_sheet(300, 400)


def upsample_image(array):
    return Image.fromarray(array).resize((600, 450), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("file_name", ["s.tif", "s.png", "s.jpg", "s.jp2"])
def test_scale_follows_declared_ppi_and_mask_keeps_sheet_grid(red_segmenter, tmp_path, file_name):
    if file_name == "s.jp2":
        tiff_path = write_raster(tmp_path / "t.tif", np.asarray(upsample_image(PIXELS)))
        with rasterio.open(tiff_path, "r+") as dataset:
            resolution = {"TIFFTAG_XRESOLUTION": 450, "TIFFTAG_YRESOLUTION": 450}
            dataset.update_tags(**resolution, TIFFTAG_RESOLUTIONUNIT=2)
        rasterio.shutil.copy(tiff_path, tmp_path / file_name, driver="JP2OpenJPEG")
    else:
        upsample_image(PIXELS).save(tmp_path / file_name, dpi=(450, 450))
    result = red_segmenter.segment(tmp_path / file_name, tmp_path / "out")
    assert result.scale["x"] == pytest.approx(2 / 3, abs=0.001)
    assert "450 ppi from the file" in result.scale["source"]
    expected = np.asarray(upsample_image(FOREGROUND * np.uint8(255))) > 127
    assert compute_iou(read_mask(result.mask), expected) > 0.88


@pytest.mark.parametrize(
    ("declared_ppi", "options", "expected"),
    [(72, {}, 1), (96, {}, 1), (301, {}, 1), (72, {"ppi": 600}, 0.5), (600, {"scale": 2}, 2)],
)
def test_scale_ignores_placeholder_ppi_and_prefers_options(
    red_segmenter, tmp_path, declared_ppi, options, expected
):
    Image.fromarray(PIXELS).save(tmp_path / "s.tif", dpi=(declared_ppi, declared_ppi))
    result = red_segmenter.segment(tmp_path / "s.tif", tmp_path / "out", **options)
    assert result.scale["x"] == expected


def test_scale_out_of_range_raises_sheet_error(red_segmenter, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "s.tif", dpi=(4800, 4800))
    with pytest.raises(SheetError, match=r"0\.0625.*0\.125 to 4.*--ppi"):
        red_segmenter.segment(tmp_path / "s.tif", tmp_path / "out")


def test_scale_uses_ground_resolution_only_with_match_ground(red_segmenter, tmp_path):
    transform = GEOTRANSFORM @ Affine.scale(0.5)
    sheet_path = write_raster(tmp_path / "s.tif", PIXELS, crs="EPSG:21781", transform=transform)
    assert red_segmenter.segment(sheet_path, tmp_path / "out").scale["x"] == 1
    result = red_segmenter.segment(sheet_path, tmp_path / "out", match_ground=True)
    assert result.scale["x"] == pytest.approx(0.5, abs=0.001)
