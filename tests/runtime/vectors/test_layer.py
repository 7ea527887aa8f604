import json

import numpy as np
import pyogrio
import pytest
import rasterio

import mapsam_edge
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.model import GeometryType
from tests.helpers import GEOTRANSFORM, draw_sheet, read_mask, write_raster

GEOJSON_OPTIONS = {"vectors": "polygons", "vector_format": "geojson"}


@pytest.mark.parametrize("geometry_type", [member.value for member in GeometryType])
def test_layer_is_empty_for_empty_mask(red_segmenter, tmp_path, geometry_type):
    pixels, transform = np.full((80, 80, 3), 200, np.uint8), rasterio.Affine.scale(0.01)
    sheet_path = write_raster(tmp_path / "s.tif", pixels, crs="EPSG:4326", transform=transform)
    result = red_segmenter.segment(sheet_path, tmp_path, vectors=geometry_type)
    assert pyogrio.read_info(result.vectors, layer="red")["features"] == 0


def test_geojson_is_in_wgs_84(red_segmenter, tmp_path):
    pixels = draw_sheet()[0]
    sheet_path = write_raster(tmp_path / "s.tif", pixels, crs="EPSG:21781", transform=GEOTRANSFORM)
    result = red_segmenter.segment(sheet_path, tmp_path / "out", **GEOJSON_OPTIONS)
    document = json.loads(result.vectors.read_text())
    assert "crs" not in document
    first_point = document["features"][0]["geometry"]["coordinates"][0][0]
    assert first_point == pytest.approx([7.44, 46.95], abs=0.02)
    total_area = sum(feature["properties"]["area_m2"] for feature in document["features"])
    assert total_area == pytest.approx(4 * read_mask(result.mask).sum(), rel=0.02)


@pytest.mark.parametrize(
    ("profile", "pattern"),
    [
        ({}, "no coordinate system"),
        ({"crs": 'LOCAL_CS["site",UNIT["metre",1]]', "transform": GEOTRANSFORM}, "local"),
    ],
)
def test_geojson_requires_geodetic_crs(red_segmenter, tmp_path, profile, pattern):
    sheet_path = write_raster(tmp_path / "s.tif", draw_sheet(64, 64)[0], **profile)
    with pytest.raises(SheetError, match=f"{pattern}.*--vector-format"):
        red_segmenter.segment(sheet_path, tmp_path / "out", **GEOJSON_OPTIONS)


def test_auto_uses_label_geometry_type_and_new_options_vectorise_again(tiny_bundle, tmp_path):
    sheet_path = write_raster(tmp_path / "s.tif", draw_sheet(300, 400, 3)[0])
    segmenter = mapsam_edge.Segmenter(tiny_bundle)
    first_result = segmenter.segment(sheet_path, tmp_path, vectors="auto")
    assert first_result.polygons and not first_result.lines and first_result.totals["polygons"] > 2
    assert segmenter.segment(sheet_path, tmp_path, vectors="polygons").status == "skipped"
    second_result = segmenter.segment(sheet_path, tmp_path, vectors="auto", min_size=1e9)
    assert (second_result.written, second_result.totals["polygons"]) == (["polygons.gpkg"], 0)
    layer_path = mapsam_edge.vectorise(first_result.mask, "auto")
    assert pyogrio.read_info(layer_path)["features"] == first_result.totals["polygons"]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [({"vectors": "auto"}, "red.*--vectors"), ({"min_confidence": 80}, "--min-confidence.*80")],
)
def test_segment_rejects_invalid_vector_options(red_segmenter, tmp_path, options, pattern):
    sheet_path = write_raster(tmp_path / "s.tif", draw_sheet(64, 64)[0])
    with pytest.raises(InputError, match=pattern):
        red_segmenter.segment(sheet_path, tmp_path, **options)
