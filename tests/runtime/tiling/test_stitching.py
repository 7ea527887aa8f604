import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from mapsam_runtime.model import TileSizes
from mapsam_runtime.sheets.orientation import Orientation
from mapsam_runtime.tiling.grid import TileAxis, TileBatcher, TileGrid
from mapsam_runtime.tiling.stitching import Blender, Stitcher

TILE_SIZES = st.sampled_from([TileSizes.from_fixed_size(32), TileSizes(16, 64, 16, 8)])
ORIENTATIONS = st.builds(Orientation, st.integers(1, 8))
LENGTHS = st.integers(1, 4) | st.integers(1, 200)
OVERLAPS, SEEDS = st.integers(0, 16), st.integers(0, 2**32)


def predict_tiled_image(image, grid, predict_tiles, rng, stitcher_class, valid_mask=None):
    """Feed `image` in strips of random heights, with a random batch size."""
    batcher, stitcher = TileBatcher(grid, lambda *_: int(rng.integers(1, 6))), stitcher_class(grid)
    output_strips = []
    for rows in np.split(np.arange(len(image)), np.unique(rng.integers(1, len(image) + 1, 5))):
        batcher.pixels.append(image[rows])
        if valid_mask is not None:
            batcher.valid_mask.append(valid_mask[rows])
        for batch in batcher.generate_batches(has_valid_mask=valid_mask is not None):
            for segment, predictions in batch.split_predictions(predict_tiles(batch.tiles)):
                output_strips.append(stitcher.add_segment(segment, predictions))
    return np.concatenate([strip for strip in output_strips if strip is not None])


def predict_green_channel(tiles):
    return tiles[..., 1] / np.float32(255)


@given(st.integers(1, 2000), TILE_SIZES, OVERLAPS, st.booleans())
def test_tile_axis_cores_partition_length_and_weights_sum_to_one(
    length, tile_sizes, overlap, is_flipped
):
    axis = TileAxis(length, tile_sizes, overlap, is_flipped)
    assert (
        tile_sizes.smallest <= axis.tile_size <= tile_sizes.largest
        and axis.tile_size % tile_sizes.step == 0
    )
    core_counts, weight_sums = np.zeros(length), np.zeros(length)
    for span, core, weights in zip(axis.spans, axis.cores, axis.weights, strict=True):
        assert 0 <= span.start <= core.start < core.stop <= span.stop <= length
        assert span.stop - span.start <= axis.tile_size
        core_counts[core] += 1
        weight_sums[span] += weights
    assert (core_counts == 1).all()
    np.testing.assert_allclose(weight_sums, 1, atol=1e-6)


@pytest.mark.parametrize("stitcher_class", [Blender, Stitcher])
@settings(max_examples=60)
@given(st.tuples(LENGTHS, LENGTHS), TILE_SIZES, OVERLAPS, ORIENTATIONS, SEEDS)
def test_tiling_round_trips_every_pixel(
    stitcher_class, shape, tile_sizes, overlap, orientation, seed
):
    rng, grid = np.random.default_rng(seed), TileGrid(shape, tile_sizes, overlap, orientation)
    image = rng.integers(0, 256, (*shape, 3), np.uint8)
    actual = predict_tiled_image(image, grid, predict_green_channel, rng, stitcher_class)
    np.testing.assert_array_equal(actual, image[..., 1])


@pytest.mark.parametrize("stitcher_class", [Blender, Stitcher])
@settings(max_examples=30)
@given(st.tuples(LENGTHS, LENGTHS), TILE_SIZES, ORIENTATIONS, SEEDS)
def test_tiling_round_trips_valid_pixels_when_tiles_are_skipped(
    stitcher_class, shape, tile_sizes, orientation, seed
):
    rng, grid = np.random.default_rng(seed), TileGrid(shape, tile_sizes, 8, orientation)
    image, valid_mask = rng.integers(0, 256, (*shape, 3), np.uint8), rng.random(shape) < 0.001
    actual = predict_tiled_image(
        image, grid, predict_green_channel, rng, stitcher_class, valid_mask
    )
    np.testing.assert_array_equal(actual[valid_mask], image[valid_mask, 1])


@settings(max_examples=16)
@given(st.integers(1, 19), st.integers(1, 19), ORIENTATIONS, SEEDS)
def test_stitcher_equals_untiled_prediction(row_step_count, column_step_count, orientation, seed):
    rng, shape = np.random.default_rng(seed), (16 * row_step_count, 16 * column_step_count)
    image = rng.integers(0, 256, (*shape, 3), np.uint8)
    grid = TileGrid(shape, TileSizes(16, 64, 16, 16), 16, orientation)

    def predict_local_mean(tiles):  # The receptive field's radius is half the overlap.
        return ndimage.uniform_filter(tiles[..., 0] * 1.0, (1, 17, 17)).round().astype(np.uint8)

    actual = predict_tiled_image(image, grid, predict_local_mean, rng, Stitcher)
    np.testing.assert_array_equal(actual, predict_local_mean(image[None])[0])


def test_blender_leaves_no_seam_between_opposite_predictions():
    rng, image = np.random.default_rng(0), np.zeros((500, 700, 3), np.uint8)
    grid = TileGrid((500, 700), TileSizes.from_fixed_size(224), 32, Orientation())

    def predict_random_constant(tiles):
        return np.ones(tiles.shape[:3], np.float32) * rng.integers(0, 2, (len(tiles), 1, 1))

    actual = predict_tiled_image(image, grid, predict_random_constant, rng, Blender).astype(int)
    assert np.ptp(actual) == 255
    assert max(np.abs(np.diff(actual, axis=axis)).max() for axis in (0, 1)) <= 16
