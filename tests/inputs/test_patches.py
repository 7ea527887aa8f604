import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsam_edge.inputs.patches import gather_patches, sample_tiles, sample_windows
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import Model, TileSizes
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.sheets.factory import create_source, open_sheet
from tests.helpers import draw_sheet, write_raster, write_sheets

MODEL = Model(("roads",), TileSizes.from_fixed_size(32))
PIXELS = draw_sheet(100, 150)[0]


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    return open_sheet(write_raster(tmp_path_factory.mktemp("scans") / "a.tif", PIXELS))


def gather_test_patches(paths, pixel_budget=1e9, seed=0):
    sources = [create_source(path) for path in paths]
    return gather_patches(sources, MODEL, (32, 64), pixel_budget, math.inf, SheetOptions(), seed)


@settings(max_examples=30)
@given(
    window_size=st.integers(16, 160),
    max_count=st.integers(1, 20),
    margin_fraction=st.sampled_from([0, 0.04, 0.2]),
)
def test_sample_windows_returns_distinct_windows_with_their_pixels(
    sheet, window_size, max_count, margin_fraction
):
    rng = np.random.default_rng(0)
    strips = dict(
        sample_windows(sheet, window_size, max_count, rng, margin_fraction=margin_fraction)
    )
    assert 1 <= len(strips) <= max_count
    for (top, left, height, width), strip in strips.items():
        assert strip.pixels.shape == (min(window_size, 100), min(window_size, 150), 3)
        np.testing.assert_array_equal(strip.pixels, PIXELS[top : top + height, left : left + width])
        assert left >= min(round(margin_fraction * 150), (150 - width) // 2)
    if margin_fraction:
        for window_a, window_b in combinations(strips, 2):
            assert (
                abs(window_a.top - window_b.top) >= window_a.height
                or abs(window_a.left - window_b.left) >= window_a.width
            )


def test_sample_tiles_is_deterministic_and_pads_small_sheets(tmp_path):
    sources = [create_source(path) for path in write_sheets(tmp_path, 3, size=40)]
    actual = sample_tiles(sources, MODEL, 64, 2)
    assert actual.shape == (2, 64, 64, 3)
    np.testing.assert_array_equal(actual, sample_tiles(sources, MODEL, 64, 2))


def test_gather_patches_does_not_crop_small_sheets_and_reports_corrupt_files(tmp_path):
    paths = write_sheets(tmp_path, 4, size=60)
    (tmp_path / "corrupt.tif").write_bytes(b"II*\0")
    patches, (error_message,) = gather_test_patches([*paths, tmp_path / "corrupt.tif"])
    assert {patch.sheet_uri for patch in patches} == set(map(str, paths))
    assert [patch.pixels.shape for patch in patches] == [(60, 60, 3)] * 4
    assert "corrupt.tif" in error_message


def test_gather_patches_stops_at_pixel_budget(tmp_path):
    paths = write_sheets(tmp_path, 5, size=96)
    assert len(gather_test_patches(paths, pixel_budget=8 * 32**2)[0]) == 8
    assert len(gather_test_patches(paths, pixel_budget=0)[0]) == 4


def test_gather_patches_rejects_single_patch(tmp_path):
    (path,) = write_sheets(tmp_path, 1, size=32)
    with pytest.raises(InputError) as exc_info:
        gather_test_patches([path])
    assert exc_info.value.path == str(path)
