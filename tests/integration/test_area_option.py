"""The `area` option of `segment` and `infer`, with raster and vector areas of interest."""

from unittest.mock import Mock

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from PIL import Image

from mapsam_edge import infer
from mapsam_runtime.errors import SheetError
from mapsam_runtime.georef.geodesy import reproject_geometries
from tests.helpers import GEOTRANSFORM, draw_sheet, read_mask, write_raster
from tests.labels.label_helpers import save_geometries

PIXELS, FOREGROUND = draw_sheet(300, 400)
SWISS_CRS = "EPSG:21781"


@pytest.fixture
def sheet(tmp_path):
    return write_raster(tmp_path / "s.tif", PIXELS, crs=SWISS_CRS, transform=GEOTRANSFORM)


def read_valid_mask(result):
    with rasterio.open(result.mask) as mask:
        return mask.read_masks(1) > 0


@pytest.mark.parametrize("suffix", [".png", ".gpkg", ".geojson"])
def test_area_masks_result_and_skips_outside_tiles(
    red_segmenter, sheet, tmp_path, monkeypatch, suffix
):
    full_mask = read_mask(red_segmenter.segment(sheet, tmp_path / "full").mask)
    area_path, expected = tmp_path / f"area{suffix}", np.zeros_like(full_mask)
    expected[200:280, 10:100] = True
    polygons = np.array([shapely.box(600_020, 199_440, 600_200, 199_600)])
    if suffix == ".png":
        Image.fromarray(expected.astype(np.uint8)).save(area_path)
    elif suffix == ".gpkg":
        save_geometries(area_path, polygons, SWISS_CRS)
    else:
        (polygon,) = reproject_geometries(polygons, SWISS_CRS, "EPSG:4326")
        area_path.write_text(shapely.to_geojson(polygon))
    predict_spy = Mock(wraps=red_segmenter.predictor.predict_raw)
    monkeypatch.setattr(red_segmenter.predictor, "predict_raw", predict_spy)
    result = red_segmenter.segment(sheet, tmp_path / "out", area=area_path)
    np.testing.assert_array_equal(read_valid_mask(result), expected)
    np.testing.assert_array_equal(read_mask(result.mask), full_mask & expected)
    assert 0 < sum(len(call.args[0]) for call in predict_spy.call_args_list) <= 9  # Of 48 tiles


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cropped.png", "same size"), ("disjoint.geojson", "no polygon"), ("empty.png", "--area")],
)
def test_area_that_does_not_match_sheet_raises_sheet_error(
    red_segmenter, sheet, tmp_path, name, expected
):
    Image.fromarray(FOREGROUND[:100]).save(tmp_path / "cropped.png")
    (tmp_path / "disjoint.geojson").write_text(shapely.to_geojson(shapely.box(8, 47, 8.1, 47.1)))
    Image.new("L", (400, 300)).save(tmp_path / "empty.png")
    with pytest.raises(SheetError, match=expected) as exc_info:
        red_segmenter.segment(sheet, tmp_path / "out", area=tmp_path / name)
    assert name in str(exc_info.value)


def test_area_mask_in_display_orientation_is_rotated_to_stored_grid(red_segmenter, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "s.png", exif=exif)
    Image.fromarray(FOREGROUND).save(tmp_path / "area.png")
    result = red_segmenter.segment(tmp_path / "s.png", tmp_path / "out", area=tmp_path / "area.png")
    np.testing.assert_array_equal(read_valid_mask(result), np.rot90(FOREGROUND))


def test_own_frame_selects_one_index_polygon_per_sheet(red_segmenter, tmp_path):
    neatlines = []
    for index in range(2):
        transform = GEOTRANSFORM @ Affine.translation(240 * index, 0)
        path = tmp_path / f"scans/{index}.tif"
        write_raster(path, PIXELS[:, :320], crs=SWISS_CRS, transform=transform)
        neatlines.append(shapely.box(*(transform @ (40, 280)), *(transform @ (280, 40))))

    def count_valid_pixels(**options):
        results = infer(red_segmenter, tmp_path / "scans", tmp_path / "out", **options)
        return [read_valid_mask(result).sum() for result in results]

    unnamed_index = save_geometries(tmp_path / "unnamed.gpkg", neatlines, SWISS_CRS)
    assert count_valid_pixels(area=unnamed_index) == [240 * 280] * 2
    assert count_valid_pixels(area=unnamed_index, own_frame=True) == [240 * 240] * 2
    named_index = save_geometries(tmp_path / "named.gpkg", neatlines, SWISS_CRS, sheet=["1", "0"])
    assert count_valid_pixels(area=named_index, own_frame=True) == [240 * 40] * 2


@pytest.mark.parametrize("west", [179.99, -180.01])
@pytest.mark.parametrize("crs", ["EPSG:3460", "EPSG:4326"])
def test_area_crosses_antimeridian(red_segmenter, tmp_path, west, crs):
    transform = Affine(6e-5, 0, west, 0, -6e-5, -16.8)
    sheet = write_raster(tmp_path / "a.tif", PIXELS[:, :320], crs="EPSG:4326", transform=transform)
    corners = [(179.98, -16.79), (-179.98, -16.79), (-179.98, -16.8096), (179.98, -16.8096)]
    polygons = reproject_geometries(np.array([shapely.Polygon(corners)]), "EPSG:4326", crs)
    area_path = save_geometries(tmp_path / "area.gpkg", polygons, crs)
    actual = read_valid_mask(red_segmenter.segment(sheet, tmp_path / "out", area=area_path))
    assert actual[:159].all() and not actual[161:].any()


def test_area_with_undefined_crs_uses_sheet_crs(red_segmenter, sheet, tmp_path):
    crs = 'LOCAL_CS["Undefined Cartesian SRS",UNIT["Meter",1]]'
    left_half = shapely.box(600_000, 199_400, 600_400, 200_000)
    area_path = save_geometries(tmp_path / "area.gpkg", [left_half], crs)
    result = red_segmenter.segment(sheet, tmp_path / "out", area=area_path)
    assert read_valid_mask(result).sum() == 300 * 200
