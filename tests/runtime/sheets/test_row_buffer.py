import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mapsam_runtime.sheets.row_buffer import Resampler, crop_windows
from mapsam_runtime.sheets.source import Window

HEIGHT, WIDTH = 600, 12
IMAGE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH), np.uint8)
SPLIT_ROWS = st.sets(st.integers(1, HEIGHT - 1), max_size=8).map(sorted)


@st.composite
def generate_window(draw):
    top, left = draw(st.integers(0, HEIGHT - 1)), draw(st.integers(0, WIDTH - 1))
    return Window(top, left, draw(st.integers(1, HEIGHT - top)), draw(st.integers(1, WIDTH - left)))


@settings(max_examples=40)
@given(split_rows=SPLIT_ROWS, windows=st.lists(generate_window(), max_size=5).map(sorted))
def test_crop_windows_equals_slicing(split_rows, windows):
    crops = crop_windows(iter(np.split(IMAGE, split_rows)), windows)
    for actual, (top, left, height, width) in zip(crops, windows, strict=True):
        np.testing.assert_array_equal(actual, IMAGE[top : top + height, left : left + width])


@settings(max_examples=40)
@given(split_rows=SPLIT_ROWS, target_shape=st.tuples(st.integers(1, 1500), st.integers(1, 30)))
def test_resampler_output_is_independent_of_chunk_sizes(split_rows, target_shape):
    def resample_chunks(chunks):
        resampler = Resampler(IMAGE.shape, target_shape, Image.Resampling.LANCZOS)
        return np.concatenate([rows for chunk in chunks for rows in resampler.resample_rows(chunk)])

    actual = resample_chunks(np.split(IMAGE, split_rows))
    assert actual.shape == target_shape
    np.testing.assert_array_equal(actual, resample_chunks([IMAGE]))
