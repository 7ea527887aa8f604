from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsam_edge.web.studio.sheet_view import SheetView, expand_window
from mapsam_edge.web.studio.tile_cache import TILE_SIZE, TilePyramid, assemble_window
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.orientation import Orientation
from mapsam_runtime.sheets.source import Window

side_lengths = st.integers(1, 1100) | st.sampled_from([511, 512, 513, 1024, 1025])


def make_fake_sheet(shape, orientation_tag=1):
    source = SimpleNamespace(uri="sheet", signature=None)
    orientation = Orientation(orientation_tag)
    return SimpleNamespace(shape=shape, orientation=orientation, source=source, page=1)


@settings(max_examples=15)
@given(
    shape=st.tuples(side_lengths, side_lengths), strip_height=st.integers(50, 1200), data=st.data()
)
def test_pyramid_reproduces_any_window_for_any_strip_height(shape, strip_height, data):
    probabilities = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    strips = np.split(probabilities, range(strip_height, shape[0], strip_height))
    pyramid = TilePyramid(make_fake_sheet(shape), lambda: strips)
    top, left = (data.draw(st.integers(0, length - 1)) for length in shape)
    window = expand_window(Window(top, left, 1, 1), data.draw(st.integers(0, 600)), shape)
    actual = assemble_window(window, lambda *index: pyramid.read_probabilities(0, *index))
    expected = probabilities[window.top :, window.left :][: window.height, : window.width]
    assert actual.shape == (window.height, window.width)
    np.testing.assert_array_equal(actual, expected)
    assert max(shape) <= TILE_SIZE << pyramid.max_zoom_level


def test_pyramid_stores_foreground_fraction_above_level_zero():
    probabilities = np.full((600, 600), 100, np.uint8)
    probabilities[::2] = 130
    pyramid = TilePyramid(make_fake_sheet((600, 600)), lambda: [probabilities])
    assert np.unique(pyramid.read_probabilities(1, 0, 0)[:300, :300]).tolist() == [128]


def test_pyramid_raises_build_error_on_read():
    def read_strips():
        raise OSError("disk failure")

    with pytest.raises(SheetError, match="disk failure"):
        TilePyramid(make_fake_sheet((10, 10)), read_strips).read_encoded_tile(0, 0, 0)


@settings(max_examples=30)
@given(orientation_tag=st.integers(1, 8), point=st.tuples(side_lengths, side_lengths))
def test_display_coordinates_round_trip(orientation_tag, point):
    view = SheetView("id", make_fake_sheet((1100, 1100), orientation_tag), None)
    display_point = view.to_display_geojson(shapely.Point(point))["coordinates"]
    np.testing.assert_array_equal(view.to_stored_points(np.array([display_point])), [point])
