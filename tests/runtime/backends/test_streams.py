import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapsam_runtime.backends.streams import DeviceArray, split_into_batches
from mapsam_runtime.errors import InputError
from tests.fakes.cuda import FakeDeviceArray

TILES = np.zeros((5, 64, 64, 3), np.uint8)


@given(st.integers(0, 200), st.sets(st.integers(2, 64), max_size=3))
def test_split_into_batches_covers_each_row_once_with_limited_padding(row_count, larger_sizes):
    batch_sizes = [1, *sorted(larger_sizes)]
    batches = list(split_into_batches(row_count, batch_sizes))
    actual_rows = [row for rows, _ in batches for row in range(row_count)[rows]]
    assert actual_rows == list(range(row_count))
    for rows, batch_size in batches:
        assert batch_size in batch_sizes
        assert 0.75 * batch_size <= rows.stop - rows.start <= batch_size


@given(st.integers(0, 4), st.integers(1, 9))
def test_device_array_slice_matches_numpy_slice(start_row, row_count):
    rows = slice(start_row, start_row + row_count)
    actual, expected = DeviceArray.from_array(FakeDeviceArray(TILES))[rows], TILES[rows]
    assert actual.device_pointer == expected.ctypes.data
    assert (actual.shape, actual.nbytes) == (expected.shape, expected.nbytes)


@pytest.mark.parametrize("tiles", [TILES[..., ::-1], TILES[::2], TILES.swapaxes(1, 2)])
def test_device_array_rejects_non_contiguous_array(tiles):
    with pytest.raises(InputError, match="strides"):
        DeviceArray.from_array(FakeDeviceArray(tiles))


def test_cpu_backend_rejects_device_array(red_segmenter):
    with pytest.raises(InputError, match=red_segmenter.backend):
        red_segmenter.predict(FakeDeviceArray(TILES))
