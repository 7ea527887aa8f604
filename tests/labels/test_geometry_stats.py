"""Geometry statistics of labels, and the separation of adjacent polygons."""

import numpy as np
import pytest
import rasterio.features
import shapely
from scipy import ndimage

from mapsam_edge.labels.geometry_stats import measure_geometry_stats
from mapsam_export.synthetic_map import ROAD_WIDTH, draw_map
from mapsam_runtime.model import GeometryType
from tests.helpers import draw_sheet
from tests.labels.label_helpers import load_foreground, save_geometries, save_image


def measure_polygons(polygons):
    return measure_geometry_stats([rasterio.features.rasterize(polygons, (400, 400)) > 0])


def build_grid(cell_size, gap_pixels):
    origins = np.arange(5, 395 - cell_size, cell_size + gap_pixels)
    return [shapely.box(x, y, x + cell_size, y + cell_size) for x in origins for y in origins]


def test_measure_geometry_stats_infers_geometry_type():
    road_stats = measure_geometry_stats(
        [draw_map(224, 224, 1 + seed % 2, seed)[1] for seed in range(4)]
    )
    assert road_stats.geometry_type is GeometryType.LINES
    assert road_stats.width == pytest.approx(ROAD_WIDTH, rel=0.15)
    building_stats = measure_polygons(build_grid(8, 10))
    assert building_stats.geometry_type is GeometryType.POLYGONS
    assert building_stats.min_area < building_stats.median_area == 64


@pytest.mark.parametrize("geometry_type", GeometryType)
def test_measure_geometry_stats_keeps_explicit_geometry_type(geometry_type):
    for mask in (draw_map(224, 224)[1], draw_sheet(224, 224)[1]):
        assert measure_geometry_stats([mask], geometry_type).geometry_type is geometry_type


def test_postprocessing_limits_preserve_labelled_details():
    separated_stats, adjacent_stats = (
        measure_polygons(build_grid(180, gap_pixels)) for gap_pixels in (20, 3)
    )
    assert adjacent_stats.simplify_tolerance == 1 < separated_stats.simplify_tolerance
    assert separated_stats.min_neck_width > 10
    necks = [shapely.box(90, y, 290, y + 6) for y in (90, 290)]
    assert measure_polygons(build_grid(180, 20) + necks).min_neck_width < 6
    holed_polygons = [
        polygon.difference(polygon.centroid.buffer(6)) for polygon in build_grid(180, 20)
    ]
    assert (
        measure_polygons(holed_polygons).min_hole_area
        < np.pi * 6**2
        < separated_stats.min_hole_area
    )


@pytest.mark.parametrize(
    ("polygons", "expected_count"),
    [
        (build_grid(90, 0), 16),
        (build_grid(90, -0.6), 16),
        ([shapely.box(20, 20, 200, 380), shapely.box(180, 20, 380, 380)], 1),
        ([shapely.box(5, 5, 200, 16), shapely.box(200, 5, 211, 395)], 1),
    ],
    ids=["adjacent", "adjacent within tolerance", "overlapping", "line segments"],
)
def test_rasterisation_separates_only_adjacent_compact_polygons(tmp_path, polygons, expected_count):
    sheet_path = save_image(tmp_path / "a.png", draw_sheet(400, 400)[0])
    label_path = save_geometries(tmp_path / "a.gpkg", polygons, None)
    actual = load_foreground(sheet_path, labels=label_path, whole_sheet=True)
    assert ndimage.label(actual, np.ones((3, 3)))[1] == expected_count
    assert actual.sum() > 0.92 * shapely.union_all(polygons).area
