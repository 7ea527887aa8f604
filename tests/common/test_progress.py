import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapsam_edge.common.progress import estimate_remaining_seconds


@given(
    total_seconds=st.floats(1, 1e6),
    start_progress=st.floats(0, 0.5),
    increment=st.floats(0.001, 0.5),
)
def test_estimate_remaining_seconds_is_exact_at_constant_speed(
    total_seconds, start_progress, increment
):
    actual = estimate_remaining_seconds(
        total_seconds * increment, start_progress, start_progress + increment
    )
    assert actual == pytest.approx(total_seconds * (1 - start_progress - increment), abs=1e-6)


@pytest.mark.parametrize(("progress", "min_increment"), [(0.5, 0), (0.4, 0), (0.51, 0.02)])
def test_estimate_remaining_seconds_is_none_without_enough_progress(progress, min_increment):
    assert estimate_remaining_seconds(10, 0.5, progress, min_increment) is None
