import json

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.features
import shapely
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS

import mapsam_edge
from mapsam_runtime.errors import InputError
from mapsam_runtime.georef.geodesy import get_geodesic_size
from mapsam_runtime.georef.georeferencing import Georeferencing
from tests.helpers import compute_iou, draw_sheet, read_mask, write_raster

PIXELS = draw_sheet(300, 400)[0]
NORTH_UP_TRANSFORM = Affine(7, 0, 600_000, 0, -7, 200_000)
ROTATED_TRANSFORM = Affine.translation(5000, 9000) @ Affine.rotation(25) @ Affine.scale(3, -2)
CUSTOM_CRS = CRS.from_proj4("+proj=bonne +lat_1=46.95 +lon_0=7.44 +ellps=bessel +units=m")
CORNER_GCPS = [
    GroundControlPoint(y, x, *(ROTATED_TRANSFORM @ (x, y))) for x in (0, 400) for y in (0, 300)
]


def write_world_file(path):
    centre_transform = ROTATED_TRANSFORM @ Affine.translation(0.5, 0.5)
    path.write_text(
        "".join(f"{getattr(centre_transform, coefficient)!r}\n" for coefficient in "adbecf")
    )


def read_geometries(path):
    return shapely.from_wkb(pyogrio.raw.read(path)[2])


def assert_layer_matches_mask(layer_path, transform, mask_path):
    expected = read_mask(mask_path)
    geometries = read_geometries(layer_path)
    actual = rasterio.features.rasterize(geometries, expected.shape, transform=transform) > 0
    assert compute_iou(actual, expected) > 0.96


@pytest.mark.parametrize("source", ["geotransform", "control points", "world file", "none"])
def test_georeferencing_is_copied_to_mask_and_layer(red_segmenter, tmp_path, source):
    profiles = {
        "geotransform": {"crs": CUSTOM_CRS, "transform": ROTATED_TRANSFORM},
        "control points": {"crs": CUSTOM_CRS, "gcps": CORNER_GCPS},
    }
    sheet_path = write_raster(tmp_path / "s.tif", PIXELS, **profiles.get(source, {}))
    if source == "world file":
        write_world_file(tmp_path / "s.tfw")
    result = red_segmenter.segment(sheet_path, tmp_path / "out", vectors="polygons")
    with rasterio.open(result.mask) as mask, rasterio.open(sheet_path) as scan:
        assert mask.crs == (scan.crs or scan.gcps[1])
        assert mask.transform.almost_equals(
            Affine.identity() if source == "none" else ROTATED_TRANSFORM
        )
    # QGIS displays a raster with no georeferencing at negative y.
    expected_transform = Affine.scale(1, -1) if source == "none" else ROTATED_TRANSFORM
    assert_layer_matches_mask(result.vectors, expected_transform, result.mask)
    crs = pyogrio.read_info(result.vectors)["crs"]
    assert CRS.from_user_input(crs) == CUSTOM_CRS if source in profiles else crs is None


def test_vectorise_uses_georeferencing_added_after_inference(red_segmenter, tmp_path):
    sheet_path = write_raster(tmp_path / "s.tif", PIXELS)
    result = red_segmenter.segment(sheet_path, tmp_path / "out", probabilities=True)
    with rasterio.open(result.probabilities) as probabilities:
        np.testing.assert_array_equal(probabilities.read(1) > 127, read_mask(result.mask))
    write_world_file(tmp_path / "s.tfw")
    layer_path = mapsam_edge.vectorise(result.mask, "polygons")
    assert_layer_matches_mask(layer_path, ROTATED_TRANSFORM, result.mask)
    (confidence,) = pyogrio.raw.read(layer_path, columns=["confidence"])[3]
    assert (confidence > 0.5).all()
    with pytest.raises(InputError, match="--overwrite"):
        mapsam_edge.vectorise(result.mask, "polygons")


def test_mask_keeps_crs_that_geotiff_keys_cannot_encode(red_segmenter, tmp_path):
    crs = CRS.from_proj4("+proj=tpers +h=5500000 +lat_0=40 +lon_0=0 +tilt=10 +azi=0 +ellps=WGS84")
    sheet_path = write_raster(tmp_path / "s.tif", PIXELS, crs=crs, transform=ROTATED_TRANSFORM)
    with rasterio.open(red_segmenter.segment(sheet_path, tmp_path / "out").mask) as mask:
        assert "tpers" in mask.crs.to_wkt()


@pytest.mark.parametrize("seed", range(30))
def test_default_method_bounds_error_for_noisy_control_points(seed):
    rng, is_in_two_rows = np.random.default_rng(seed), seed % 2
    point_count = rng.integers(4, 16)
    pixel_points = rng.uniform(10, 310, (point_count, 2))
    pixel_points[:4] = [(20, 40), (300, 40), (20, 280), (300, 280)]
    if is_in_two_rows:
        pixel_points[:, 1] = np.where(pixel_points[:, 1] < 160, 40, 280) + rng.normal(
            0, 2, point_count
        )
    noisy_points = pixel_points + rng.normal(0, 0.5, pixel_points.shape)
    control_points = np.column_stack([noisy_points, *(NORTH_UP_TRANSFORM @ pixel_points.T)])
    georeferencing = Georeferencing(None, None, control_points)
    georeferencing = georeferencing.apply_overrides((320, 320), None, None)
    test_points = rng.uniform(15, 305, (200, 2))
    actual, expected = (
        georeferencing.to_map(test_points),
        np.column_stack(NORTH_UP_TRANSFORM @ test_points.T),
    )
    assert np.abs(actual - expected).max() < 5 * NORTH_UP_TRANSFORM.a
    assert georeferencing.method == "order1" or not is_in_two_rows
    np.testing.assert_allclose(georeferencing.to_pixels(actual), test_points, atol=0.01)


@pytest.mark.parametrize(
    ("grid_size", "requested_method", "expected_method", "is_exact_fit"),
    [
        (3, None, "order2", False),
        (5, None, "order3", True),
        (3, "order1", "order1", False),
        (3, "spline", "spline", True),
    ],
)
def test_control_point_fit_is_recorded_and_reused_by_vectorise(
    red_segmenter, tmp_path, grid_size, requested_method, expected_method, is_exact_fit
):
    grid_coordinates = np.linspace(10, 310, grid_size)
    gcps = [
        GroundControlPoint(y, x, *(NORTH_UP_TRANSFORM @ (x + 2e-6 * (x - 160) ** 2 * (y - 100), y)))
        for x in grid_coordinates
        for y in grid_coordinates
    ]
    sheet_path = write_raster(
        tmp_path / "a.tif", draw_sheet(320, 320)[0], crs="EPSG:21781", gcps=gcps
    )
    options = {"transformation": requested_method, "vectors": "polygons"}
    result = red_segmenter.segment(sheet_path, tmp_path / "out", **options)
    fit = json.loads(result.record.read_text())["control_points"]
    assert fit == result.control_points
    assert (fit["method"], fit["points"]) == (expected_method, len(gcps))
    assert (fit["residual_px"] == 0) == is_exact_fit
    sheet_path.unlink()
    actual = read_geometries(mapsam_edge.vectorise(result.mask, "polygons", tmp_path / "new.gpkg"))
    assert shapely.equals_exact(actual, read_geometries(result.vectors), 1e-3).all()


@pytest.mark.parametrize(
    ("crs", "points", "expected_metres"),
    [
        ("EPSG:4326", [(0, 0), (0.01, 0)], 1113.2),
        ("EPSG:3857", [(0, 8_399_738), (1000, 8_399_738)], 501.3),  # At 60 degrees north
        ("EPSG:2263", [(1e6, 2e5), (1e6 + 1000, 2e5)], 304.8),  # In feet
        ("EPSG:4807", [(0, 0), (0.01, 0)], 1001.9),  # In grads
    ],
)
def test_measure_geodesic_returns_metres_in_any_crs(crs, points, expected_metres):
    (actual,) = get_geodesic_size(np.array([shapely.LineString(points)]), CRS.from_string(crs))
    assert actual == pytest.approx(expected_metres, rel=0.001)
