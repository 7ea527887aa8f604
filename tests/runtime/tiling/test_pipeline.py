import numpy as np
import pytest
import rasterio
from PIL import Image

from mapsam_runtime.sheets.row_buffer import Resampler
from mapsam_runtime.tiling.prefetch import prefetch_items
from tests.helpers import compute_iou, draw_sheet, read_mask, write_raster


@pytest.mark.parametrize("seed", range(12))
def test_resampler_by_strips_equals_whole_image_resize(seed):
    rng = np.random.default_rng(seed)
    source_shape = tuple(rng.integers(1, 700, 2))
    target_shape = tuple(max(1, round(length * 2 ** rng.uniform(-3, 2))) for length in source_shape)
    image = rng.integers(0, 256, source_shape, np.uint8)
    resampler = Resampler(source_shape, target_shape, Image.Resampling.LANCZOS)
    strips = filter(len, np.split(image, np.unique(rng.integers(1, len(image) + 1, 5))))
    actual = np.concatenate([rows for strip in strips for rows in resampler.resample_rows(strip)])
    expected = Image.fromarray(image).resize(target_shape[::-1], Image.Resampling.LANCZOS)
    assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (63, 65), (257, 513)])
def test_segment_accepts_any_sheet_shape(red_segmenter, tmp_path, shape):
    sheet_path = write_raster(tmp_path / "s.tif", np.full((*shape, 3), (200, 40, 40), np.uint8))
    result = red_segmenter.segment(sheet_path, tmp_path / "out")
    with rasterio.open(result.mask) as mask:
        assert (mask.shape, mask.block_shapes) == (shape, [(256, 256)])
        assert mask.compression.name == "packbits"
        assert (mask.read(1) == 255).all()
    with Image.open(result.preview) as preview:
        assert preview.size == shape[::-1]


def test_preview_overlays_mask_on_downsampled_sheet(red_segmenter, tmp_path):
    pixels, expected = draw_sheet(400, 3400)
    result = red_segmenter.segment(write_raster(tmp_path / "s.tif", pixels), tmp_path / "out")
    assert compute_iou(read_mask(result.mask), expected) > 0.9
    preview = np.asarray(Image.open(result.preview).convert("RGB"))
    assert compute_iou(preview[..., 1] < 40, expected[2::4, 2::4]) > 0.8


def test_prefetch_propagates_errors_and_closes_source():
    closed_item_counts = []

    def generate_numbers(item_count):
        try:
            yield from range(item_count)
            raise KeyError
        finally:
            closed_item_counts.append(item_count)

    with pytest.raises(KeyError), prefetch_items(generate_numbers(3)) as items:
        list(items)
    with prefetch_items(generate_numbers(10**9)) as items:
        assert next(items) == 0
    assert closed_item_counts == [3, 10**9]
