import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from mapsam_runtime.sheets.mask_classes import read_binary_mask


@settings(max_examples=25)
@given(
    cells=arrays(bool, (5, 6)).filter(lambda cells: cells.any() and not cells.all()),
    foreground=st.sampled_from([1, 7, 128, 255, (255, 0, 0), (1, 1, 1), (255, 255, 255)]),
)
def test_binary_mask_round_trips_in_any_foreground_colour(tmp_path_factory, cells, foreground):
    expected, path = cells.repeat(8, 0).repeat(8, 1), tmp_path_factory.mktemp("mask") / "a.png"
    Image.fromarray(np.multiply.outer(expected, foreground).astype(np.uint8)).save(path)
    mask = read_binary_mask(path)
    actual = np.concatenate(list(mask.read_mask_strips(mask.image.sheet)))
    np.testing.assert_array_equal(actual, expected)
