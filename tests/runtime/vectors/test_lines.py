from functools import partial

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.features import rasterize
from scipy import ndimage
from shapely import LineString, box

from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.vectors.line_graph import LineGraph, merge_lines
from mapsam_runtime.vectors.strips import ADDED_UINT8, ERASED_UINT8
from mapsam_runtime.vectors.thinning import thin_mask
from mapsam_runtime.vectors.types import COMPONENT_FIELD
from tests.runtime.vectors.helpers import (
    generate_noise_mask,
    get_node_degrees,
    rasterise_values,
    vectorise_image,
)

ROAD_STATS = GeometryStats(GeometryType.LINES, 9, 3000, 750, 20, 0, 1)
vectorise_lines = partial(vectorise_image, GeometryType.LINES)


def rasterise_lines(lines, shape=(1200, 1300)):
    return rasterize(shapely.buffer(lines, 4.5), shape) > 0


def buffer_road(*points):
    return LineString(points).buffer(4.5, cap_style="flat")


@settings(max_examples=30)
@given(generate_noise_mask(150, sigmas=[0, 1, 2, 3]), st.integers(1, 80))
def test_lines_are_valid_and_node_ids_match_endpoints(mask, strip_height):
    batch = vectorise_lines(mask, strip_height)
    assert shapely.is_valid(batch.geometries).all()
    assert len(batch.geometries) == len(batch.confidence)
    point_by_node, component_by_node = {}, {}
    for field_name, point_index in (("from_node", 0), ("to_node", -1)):
        rows = zip(
            batch.fields[field_name], batch.fields[COMPONENT_FIELD], batch.geometries, strict=True
        )
        for node_id, component_id, line in rows:
            point = line.coords[point_index]
            assert point_by_node.setdefault(node_id, point) == point
            assert component_by_node.setdefault(node_id, component_id) == component_id
    assert len(set(point_by_node.values())) == len(point_by_node)


@settings(max_examples=30)
@given(st.lists(st.integers(2, 8), min_size=1, max_size=4), st.data())
def test_line_graph_split_then_merge_restores_lines(point_counts, data):
    rows = enumerate(point_counts)
    expected = np.array([LineString([(x, y) for x in range(stop)]) for y, stop in rows])
    graph = LineGraph(expected)
    indices = data.draw(st.lists(st.integers(0, len(graph.points) - 1)))
    parts = graph.split_lines(np.array(indices, int))
    assert len(parts) == len(expected) + len(set(indices) - set(graph.endpoint_indices.flat))
    assert len(set(LineGraph(parts).component_ids)) == len(expected)
    assert set(shapely.normalize(merge_lines(parts))) == set(shapely.normalize(expected))


@pytest.mark.parametrize("seed", range(20))
def test_thinning_preserves_components_and_holes(seed):
    noise = np.random.default_rng(seed).normal(size=(90, 90))
    mask = np.pad(ndimage.gaussian_filter(noise, 1 + seed % 3) > 0, 1)
    skeleton = np.zeros(mask.shape, bool)
    skeleton.flat[thin_mask(mask * np.uint8(200), 127)] = True
    component_ids = ndimage.label(mask, np.ones((3, 3)))[0]
    assert not (skeleton & ~mask).any() and skeleton.sum() < mask.sum() / 2
    assert ndimage.label(skeleton, np.ones((3, 3)))[1] == len(set(component_ids[skeleton]))
    assert ndimage.label(~skeleton)[1] == ndimage.label(~mask)[1]


@pytest.mark.parametrize("strip_height", [64, 301, 5000])
def test_lines_recover_junctions_and_length_of_rasterised_network(strip_height):
    angles = np.linspace(0, np.pi / 2, 40)
    expected = [
        LineString([(30, 300), (1270, 420)]),
        LineString([(400, 30), (300, 1150)]),  # A crossing
        LineString([(900, 384), (1250, 1100)]),  # A T-junction
        LineString(np.column_stack([350 + 400 * np.sin(angles), 1000 - 400 * np.cos(angles)])),
        shapely.Point(800, 150).buffer(90).exterior,
    ]
    spur = LineString([(600, 355), (601, 343)])
    mask = rasterise_lines([*expected, spur])
    mask[:, 1020:1030] &= np.arange(1200)[:, None] > 500  # A gap
    mask[316:318, 200:202] = False  # A small hole
    mask[50:53, 50:53] = True  # A small component
    batch = vectorise_lines(mask, strip_height)
    actual = batch.geometries
    assert get_node_degrees(actual) == [1] * 6 + [2, 3, 3, 4]
    assert shapely.length(actual).sum() == pytest.approx(shapely.length(expected).sum(), rel=0.02)
    assert shapely.union_all(expected).buffer(4).contains(shapely.union_all(actual))
    assert np.median(batch.confidence) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("distance", "expected"), [(17, [1, 1, 1, 3]), (38, [1, 1, 1, 1])])
def test_gap_closing_connects_dangle_only_to_nearby_line(distance, expected):
    roads = [LineString([(20, 100), (280, 100)]), LineString([(150, 100 + distance), (150, 280)])]
    actual = vectorise_lines(rasterise_lines(roads, (300, 300)), 128).geometries
    assert get_node_degrees(actual) == expected


def test_gap_closing_follows_low_probabilities():
    detour = [(120, 200), (160, 140), (240, 140), (280, 200)]
    strong_roads = (
        (buffer_road((0, 200), (120, 200)), 240),
        (buffer_road((280, 200), (400, 200)), 240),
    )
    weak_link, weak_branch = (buffer_road(*detour), 90), (buffer_road((60, 200), (60, 280)), 90)
    image = rasterise_values(weak_link, weak_branch, *strong_roads)
    (actual,) = vectorise_lines(image, stats=ROAD_STATS).geometries
    assert shapely.hausdorff_distance(actual, LineString([(0, 200), *detour, (400, 200)])) < 8
    assert len(vectorise_lines(rasterise_values(*strong_roads), stats=ROAD_STATS).geometries) == 2
    assert (
        len(vectorise_lines(rasterise_values(weak_link, *strong_roads), max_gap=0).geometries) == 2
    )


def test_lines_are_not_shifted_by_adjacent_low_probabilities():
    image = rasterise_values((box(0, 100, 400, 290), 60), (buffer_road((0, 100), (400, 100)), 240))
    (actual,) = vectorise_lines(image, stats=ROAD_STATS).geometries
    assert shapely.hausdorff_distance(actual, LineString([(0, 100), (400, 100)])) < 2


def test_min_confidence_removes_isolated_lines_but_not_branches():
    image = rasterise_values(
        (buffer_road((200, 50), (200, 150)), 160),
        (buffer_road((0, 50), (400, 50)), 240),
        (buffer_road((100, 250), (200, 280)), 160),
    )
    assert get_node_degrees(vectorise_lines(image, stats=ROAD_STATS).geometries) == [1, 1, 1, 3]
    assert len(vectorise_lines(image, stats=ROAD_STATS, min_confidence=0).geometries) == 4


@pytest.mark.parametrize("blob_size", [40, 90, 600])
def test_lines_are_unaffected_by_blob(blob_size):
    mask = rasterise_lines([LineString([(20, 30), (200, 60)]), LineString([(100, 45), (90, 200)])])
    expected = vectorise_lines(mask).geometries
    mask[400 : 400 + blob_size, 400 : 400 + blob_size] = True
    assert set(vectorise_lines(mask).geometries) == set(expected)


@pytest.mark.parametrize("skew_degrees", [0, 1.2])
def test_neatline_filter_removes_neatline_and_scale_bar_but_not_straight_road(skew_degrees):
    def rotate_lines(*lines):
        return [shapely.affinity.rotate(line, skew_degrees, (650, 600)) for line in lines]

    roads = rotate_lines(LineString([(85, 220), (1215, 220)]), LineString([(500, 85), (700, 1015)]))
    collar = rotate_lines(box(80, 80, 1220, 1020).exterior, LineString([(400, 1100), (900, 1100)]))
    mask = rasterise_lines(roads + collar)
    mask[400:480, :200] = False
    actual = shapely.union_all(vectorise_lines(mask).geometries)
    assert shapely.hausdorff_distance(actual, shapely.union_all(roads)) < 25
    assert shapely.length(vectorise_lines(mask, keep_frame=True).geometries).sum() > 6000


@pytest.mark.parametrize("margin", [0, 60])
def test_neatline_filter_keeps_road_grid(margin):
    expected = [LineString([(margin, y), (1300 - margin, y)]) for y in (200, 600, 1000)]
    expected += [LineString([(x, margin), (x, 1200 - margin)]) for x in (200, 650, 1100)]
    actual = vectorise_lines(rasterise_lines(expected)).geometries
    assert shapely.length(actual).sum() == pytest.approx(shapely.length(expected).sum(), rel=0.01)


def test_corrections_keep_erased_gap_and_short_user_added_line():
    image = rasterise_values(
        (buffer_road((0, 99), (400, 99)), 240),
        (box(190, 90, 210, 110), ERASED_UINT8),
        (buffer_road((99, 200), (130, 200)), ADDED_UINT8),
    )
    assert len(vectorise_lines(image, stats=ROAD_STATS, has_user_edits=True).geometries) == 3
    assert len(vectorise_lines(image, stats=ROAD_STATS).geometries) == 1


ROAD = buffer_road((60, 150), (340, 150))
NEATLINE = box(30, 40, 370, 240).exterior.buffer(4.5)


@pytest.mark.parametrize(
    ("predicted_geometries", "added_geometry", "test_point"),
    [
        pytest.param([], buffer_road((200, 150), (200, 167)), (200, 162), id="spur"),
        pytest.param([], box(180, 200, 250, 230), (215, 215), id="blob"),
        pytest.param([], box(196, 200, 203, 207).exterior.buffer(2), (203, 203), id="small loop"),
        pytest.param([], buffer_road((120, 280), (260, 280)), (190, 280), id="scale bar"),
        pytest.param([NEATLINE], buffer_road((120, 40), (260, 40)), (190, 40), id="on neatline"),
        pytest.param([NEATLINE], buffer_road((120, 10), (260, 22)), (190, 16), id="in collar"),
    ],
)
def test_corrections_keep_user_added_lines_that_postprocessing_removes(
    predicted_geometries, added_geometry, test_point
):
    layers = [(geometry, 240) for geometry in (ROAD, *predicted_geometries)]
    image = rasterise_values(*layers, (added_geometry, ADDED_UINT8))
    uncorrected_lines, corrected_lines = (
        vectorise_lines(image, stats=ROAD_STATS, has_user_edits=has_user_edits).geometries
        for has_user_edits in (False, True)
    )
    assert shapely.distance(uncorrected_lines, shapely.Point(test_point)).min() > 8
    assert shapely.distance(corrected_lines, shapely.Point(test_point)).min() < 2
    # Predicted parts of the neatline are still removed.
    assert shapely.covers(shapely.union(ROAD, added_geometry).buffer(3), corrected_lines).all()
