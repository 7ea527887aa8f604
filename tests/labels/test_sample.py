import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsam_edge.labels.sample import Sample


def build_sample(height, width):
    """Return a sample whose channels 0 and 1 contain each pixel's row and column."""
    pixels = np.dstack([*np.mgrid[:height, :width], np.zeros((height, width))]).astype(np.uint8)
    label = np.full((height, width, 1), 255, np.uint8)
    return Sample("sheet", pixels, label, np.ones(label.shape, bool))


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(4, 16), st.booleans())
def test_split_tiles_covers_expected_pixels(height, width, tile_size, cover_edges):
    tile_height, tile_width = min(tile_size, height), min(tile_size, width)
    coverage = np.zeros((height, width), int)
    for tile in build_sample(height, width).split_tiles(tile_size, cover_edges):
        assert tile.shape == (tile_height, tile_width)
        coverage[tile.pixels[..., 0], tile.pixels[..., 1]] += 1
    if cover_edges:
        assert coverage.all()
    else:
        assert coverage.max() == 1
        assert coverage.sum() == (height - height % tile_height) * (width - width % tile_width)


def test_split_tiles_omits_unlabelled_tiles():
    sample = build_sample(8, 16)
    sample.label_valid_mask[:, :8] = False
    assert [tile.name for tile in sample.split_tiles(8)] == ["sheet x8 y0"]


def test_downsample_by_invalidates_partially_labelled_blocks():
    sample = build_sample(2, 4)
    sample.label_valid_mask[0, 0] = False
    assert sample.downsample_by(2).foreground[..., 0].tolist() == [[False, True]]
