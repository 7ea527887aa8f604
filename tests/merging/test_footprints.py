import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsam_edge.merging.footprints import compute_clip_regions, find_duplicate_footprints


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=6))
def test_clip_regions_partition_union_of_footprints(origins):
    footprints = np.array([shapely.box(x, y, x + 20, y + 15) for x, y in origins])
    regions = compute_clip_regions(footprints)
    expected_area = shapely.union_all(footprints).area
    assert shapely.area(regions).sum() == pytest.approx(expected_area)
    assert shapely.union_all(regions, grid_size=1e-9).area == pytest.approx(expected_area)
    assert shapely.area(shapely.difference(regions, footprints)).max() < 1e-9


@pytest.mark.parametrize(("priority_order", "expected"), [([0, 1, 2], {1: 0}), ([2, 1, 0], {0: 1})])
def test_duplicate_footprints_map_to_higher_priority(priority_order, expected):
    footprints = np.array([shapely.box(left, 0, left + 100, 100) for left in (0, 10, 50)])
    assert find_duplicate_footprints(footprints, np.array(priority_order)) == expected
