"""Vector labels from a GIS."""

import json

import numpy as np
import pytest
import shapely
from affine import Affine
from numpy.testing import assert_array_equal

from mapsam_runtime.errors import InputError
from mapsam_runtime.georef.geodesy import reproject_geometries
from tests.helpers import GEOTRANSFORM, draw_sheet, write_raster
from tests.labels.label_helpers import load_foreground, load_samples, save_geometries

PIXELS = draw_sheet(300, 400)[0]
CRS = "EPSG:21781"
PROFILE = {"crs": CRS, "transform": GEOTRANSFORM}
ROAD_BOUNDS = 10, 100, 390, 120
ROAD_MASK = np.zeros((300, 400), bool)
ROAD_MASK[100:120, 10:390] = True


def build_map_box(left, top, right, bottom):
    return shapely.box(*(GEOTRANSFORM @ (left, bottom)), *(GEOTRANSFORM @ (right, top)))


@pytest.fixture
def sheet_path(tmp_path):
    return write_raster(tmp_path / "a.tif", PIXELS, **PROFILE)


def test_vector_label_buffers_lines_and_crops_to_area(tmp_path, sheet_path):
    road = shapely.LineString([GEOTRANSFORM @ (-25, 270), GEOTRANSFORM @ (250, 270)])
    road_path = save_geometries(tmp_path / "road.gpkg", [road], CRS)
    area_path = save_geometries(tmp_path / "area.gpkg", [build_map_box(20, 200, 150, 290)], CRS)
    with pytest.raises(InputError, match="--line-width"):
        load_samples(sheet_path, labels=road_path)
    (actual,) = load_samples(sheet_path, labels=road_path, line_width=6, area=area_path)
    assert_array_equal(actual.pixels, PIXELS[200:290, 20:150])
    assert actual.foreground[67:73].all() and actual.foreground.sum() == 6 * 130


@pytest.mark.parametrize(
    "relative_path", ["roads.shp", "new!/roads.shp", "roads.gpkg", "roads.geojson"]
)
def test_vector_label_reprojects_to_sheet_crs(tmp_path, sheet_path, relative_path):
    geometries = reproject_geometries(np.array([build_map_box(*ROAD_BOUNDS)]), CRS, "EPSG:4326")
    (tmp_path / "new").mkdir()
    save_geometries(tmp_path / relative_path.replace("!", ""), geometries, "EPSG:4326")
    (tmp_path / "new").rename(tmp_path / "new!")
    assert_array_equal(load_foreground(sheet_path, labels=tmp_path / relative_path), ROAD_MASK)


@pytest.mark.parametrize("profile", [{}, PROFILE], ids=["ungeoreferenced", "georeferenced"])
def test_vector_label_accepts_geojson_in_pixel_coordinates(tmp_path, profile):
    sheet_path = write_raster(tmp_path / "a.tif", PIXELS, **profile)
    (tmp_path / "a.geojson").write_text(shapely.to_geojson(shapely.box(*ROAD_BOUNDS)))
    assert_array_equal(load_foreground(sheet_path, labels=tmp_path / "a.geojson"), ROAD_MASK)


def test_vector_label_rejects_degrees_for_ungeoreferenced_sheet(tmp_path):
    (tmp_path / "a.geojson").write_text(shapely.to_geojson(shapely.box(7.4, 46.9, 7.5, 47)))
    with pytest.raises(InputError, match=r"a\.geojson: .*degrees.*a\.tif"):
        load_samples(write_raster(tmp_path / "a.tif", PIXELS), labels=tmp_path / "a.geojson")


def test_vector_label_skips_null_but_rejects_malformed_geometry(tmp_path):
    road = json.loads(shapely.to_geojson(shapely.box(*ROAD_BOUNDS)))
    sheet_path, label_path = write_raster(tmp_path / "a.tif", PIXELS), tmp_path / "a.geojson"

    def load_with_geometry(extra_geometry):
        features = [{"type": "Feature", "geometry": value} for value in (road, extra_geometry)]
        label_path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return load_foreground(sheet_path, labels=label_path)

    assert_array_equal(load_with_geometry(None), ROAD_MASK)
    with pytest.raises(InputError, match=r"a\.geojson: .*malformed"):
        load_with_geometry(
            {"type": "Polygon", "coordinates": [[["1", "1"], ["9", "1"], ["9", "9"]]]}
        )


def test_vector_label_selects_layer_class_field_and_area_layer(tmp_path, sheet_path):
    path = tmp_path / "labels.gpkg"
    geometries = [build_map_box(*ROAD_BOUNDS), build_map_box(10, 200, 390, 220)]
    save_geometries(path, geometries, CRS, "routes", category=["road", "canal"])
    save_geometries(path, [build_map_box(0, 0, 200, 300)], CRS, "area")
    with pytest.raises(InputError, match=r"routes, area.*--layer"):
        load_samples(sheet_path, labels=path)
    options = {"labels": path, "layer": "routes", "area_layer": "area"}
    with pytest.raises(InputError, match=r"--class-field .*category.*'type'"):
        load_samples(sheet_path, "road", class_field="type", **options)
    actual = load_foreground(sheet_path, "road", class_field="category", **options)
    assert_array_equal(actual, ROAD_MASK[:, :200])


def test_partially_labelled_sheets_require_area_or_whole_sheet(tmp_path):
    scan_directory = tmp_path / "scans"
    write_raster(scan_directory / "a.tif", PIXELS, **PROFILE)
    distant_transform = Affine.translation(100_000, 0) @ GEOTRANSFORM
    write_raster(scan_directory / "b.tif", PIXELS, crs=CRS, transform=distant_transform)
    path = save_geometries(tmp_path / "roads.gpkg", [build_map_box(10, 10, 120, 90)], CRS)
    with pytest.raises(InputError, match=r"7% of a\.tif.*--area.*\n.*b\.tif.*--whole-sheet"):
        load_samples(scan_directory, labels=path)
    samples = load_samples(scan_directory, labels=path, whole_sheet=True)
    assert [sample.foreground.sum() for sample in samples] == [110 * 80, 0]
