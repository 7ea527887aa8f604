from functools import partial

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.features import rasterize
from scipy import ndimage
from shapely import box

from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.vectors.contours import extract_components
from mapsam_runtime.vectors.strips import ADDED_UINT8, ERASED_UINT8, StripReader
from tests.runtime.vectors.helpers import generate_noise_mask, rasterise_values, vectorise_image

BLOCK_STATS = GeometryStats(GeometryType.POLYGONS, 60, 5000, 200, 400, 10, 1.5)
NOISE_MASKS = generate_noise_mask(70, sigmas=[0, 0.6, 2])
vectorise_polygons = partial(vectorise_image, GeometryType.POLYGONS)


def to_sorted_wkt(geometries):
    return sorted(shapely.to_wkt(shapely.normalize(geometries)))


@settings(max_examples=40)
@given(NOISE_MASKS)
def test_polygons_are_valid_disjoint_and_within_one_pixel_of_mask(mask):
    batch = vectorise_polygons(mask)
    polygons = batch.geometries
    assert len(polygons) == ndimage.label(mask)[1]
    assert shapely.is_valid(polygons).all()
    assert (shapely.get_type_id(polygons) == shapely.GeometryType.POLYGON).all()
    assert shapely.union_all(polygons).area == pytest.approx(shapely.area(polygons).sum())
    np.testing.assert_allclose(batch.confidence, 0.9, atol=0.002)
    actual = rasterize(polygons, mask.shape) > 0
    assert actual[ndimage.binary_erosion(mask, np.ones((3, 3)))].all()
    assert not actual[~ndimage.binary_dilation(mask, np.ones((3, 3)))].any()


@settings(max_examples=40)
@given(NOISE_MASKS, st.integers(1, 8))
def test_polygons_are_exact_without_simplification_for_any_strip_height(mask, strip_height):
    expected = vectorise_polygons(mask, simplify=0).geometries
    np.testing.assert_array_equal(rasterize(expected, mask.shape) > 0, mask)
    actual = vectorise_polygons(mask, strip_height, simplify=0).geometries
    assert to_sorted_wkt(actual) == to_sorted_wkt(expected)
    assert shapely.is_valid(vectorise_polygons(mask, strip_height).geometries).all()


def test_polygons_keep_holes_when_simplified():
    centre = shapely.Point(100, 100)
    expected = centre.buffer(90).difference(centre.buffer(40))
    (actual,) = vectorise_polygons(rasterize([expected], (200, 200)) > 0, 64).geometries
    assert len(actual.interiors) == 1
    assert actual.area == pytest.approx(expected.area, rel=0.01)
    assert shapely.get_num_coordinates(actual) < 200  # The pixel contour has over 600 points.


@pytest.mark.parametrize("angle", [0, 7, 23, 45, 71])
def test_polygons_simplify_rotated_rectangle_to_four_corners(angle):
    expected = shapely.affinity.rotate(box(100, 80, 300, 220), angle)
    (actual,) = vectorise_polygons(rasterise_values((expected, 240)), stats=BLOCK_STATS).geometries
    assert len(actual.exterior.coords) == 5
    assert shapely.hausdorff_distance(actual, expected) < 1


def test_polygons_are_filtered_by_area_and_confidence_and_split_at_necks():
    image = rasterise_values(
        (box(20, 20, 120, 120), 240),
        (box(126, 20, 226, 120), 240),
        (box(120, 60, 126, 66), 240),  # A neck
        (box(40, 40, 50, 50), 1),  # A hole below min_hole_area
        (box(150, 40, 190, 80), 1),  # A hole above min_hole_area
        (box(300, 20, 310, 30), 240),  # A component below min_area
        (box(300, 100, 330, 130), 150),  # A low-confidence component
        (box(392, 200, 400, 210), 240),  # A component that the sheet's edge clips
    )
    actual = vectorise_polygons(image, stats=BLOCK_STATS).geometries
    assert sorted(shapely.area(actual)) == pytest.approx([80, 8400, 10_000], rel=0.02)
    options = {"min_size": 0, "max_neck": 0, "min_confidence": 0}
    assert len(vectorise_polygons(image, stats=BLOCK_STATS, **options).geometries) == 4
    assert len(vectorise_polygons(image).geometries) == 4


def test_polygons_keep_user_added_components_and_erased_holes():
    image = rasterise_values(
        (box(20, 20, 120, 120), 240),
        (box(40, 40, 45, 45), ERASED_UINT8),
        (box(300, 20, 305, 25), ADDED_UINT8),
    )
    actual = vectorise_polygons(image, stats=BLOCK_STATS, has_user_edits=True).geometries
    assert sorted(shapely.area(actual)) == pytest.approx([25, 9975], abs=3)


@pytest.mark.parametrize("seed", range(6))
def test_signed_areas_sum_to_pixel_counts_at_large_row_offset(seed):
    image = np.zeros((3000, 60), np.uint8)
    image[-60:] = 255 * (np.random.default_rng(seed).random((60, 60)) < 0.3 + seed / 12)
    (components,) = extract_components(StripReader(image.shape, [image]))
    ring_areas = components.rings.compute_signed_areas()
    actual = np.bincount(components.rings.component_ids, ring_areas)
    np.testing.assert_array_equal(actual, components.pixel_counts)
    assert np.count_nonzero(ring_areas > 0) == len(components.pixel_counts)
