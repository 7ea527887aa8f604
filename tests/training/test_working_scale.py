import numpy as np
import pytest
from PIL import Image

import mapsam_edge
from mapsam_edge.labels.sample import Sample
from mapsam_edge.training.dataset import select_downsample_factor
from mapsam_runtime.errors import InputError
from tests.helpers import compute_iou, draw_sheet, read_mask, write_raster


def draw_blocks(block_size, gap_width, image_size=900):
    is_inside = np.arange(image_size) % (block_size + gap_width) < block_size
    return np.outer(is_inside, is_inside)


def draw_upsampled_sheet(seed):
    return [image.repeat(2, 0).repeat(2, 1)[:-1] for image in draw_sheet(192, 256, seed)]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ([draw_blocks(120, 15)], 2),
        ([draw_blocks(120, 3)], 1),  # Parcels
        ([draw_blocks(20, 15)], 1),  # Houses
        ([~draw_blocks(120, 11)], 1),  # Roads
        ([draw_blocks(120, 15), ~draw_blocks(120, 11)], 1),
        ([draw_blocks(120, 15, image_size=224)], 1),
    ],
)
def test_select_downsample_factor_requires_wide_separated_polygons(masks, expected):
    label = np.dstack(masks) * np.uint8(255)
    assert select_downsample_factor([Sample("", label, label, label >= 0)]) == expected


@pytest.mark.usefixtures("small_crops")
@pytest.mark.parametrize("suffix", [".mapsam", ".pt"])
def test_downsampling_model_predicts_at_full_scale(suffix, tiny_options, tmp_path):
    path, label_directory = tmp_path / f"a{suffix}", tmp_path / "blobs"
    for seed in range(4):
        for name, image in zip(("images", "masks"), draw_upsampled_sheet(seed), strict=True):
            (label_directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(label_directory / name / f"{seed}.png")
    options, step_count = (tiny_options, 150) if suffix == ".pt" else ({}, 60)
    mapsam_edge.train(label_directory, path, working_scale=0.5, steps=step_count, **options)
    with pytest.raises(InputError, match="--working-scale"):
        mapsam_edge.train(label_directory, path, working_scale=1, start_from=path, **options)
    mapsam_edge.train(label_directory, path, start_from=path, steps=20, **options)
    if suffix == ".pt":
        path = mapsam_edge.export(path, tmp_path / "a.mapsam", base=options["base"]).path
    segmenter, (pixels, expected) = mapsam_edge.Segmenter(path), draw_upsampled_sheet(9)
    result = segmenter.segment(write_raster(tmp_path / "s.tif", pixels), tmp_path / "out")
    assert segmenter.model.downsample_factor == 2
    assert compute_iou(read_mask(result.mask), expected) > 0.8
    actual = segmenter.predict(pixels[None, :128, :128]) > 0.5
    assert (actual == expected[:128, :128]).mean() > 0.9
