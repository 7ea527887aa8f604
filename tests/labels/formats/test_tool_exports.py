"""Exports of annotation tools. `write_exports.py` generates exports.zip."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from PIL import Image

import mapsam_edge
from mapsam_edge.labels.formats import coco
from mapsam_runtime.errors import InputError
from tests.helpers import compute_iou, draw_sheet
from tests.labels.label_helpers import load_foreground, load_samples, save_image

EXIF_ORIENTATION_TAG = 274


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    shutil.unpack_archive(Path(__file__).with_name("exports.zip"), directory)
    return directory


@pytest.mark.parametrize(
    "tool",
    [
        "labelme",
        "cvat-coco",
        "cvat-voc",
        "pycocotools",
        "label-studio-json",
        "label-studio-png",
        "label-studio-coco",
    ],
)
def test_tool_export_matches_source_masks(export_directory, tool):
    features = ["road"] if tool == "label-studio-coco" else ["road", "lake"]
    for feature in features:
        actual = load_foreground(export_directory / tool, feature)
        expected = np.asarray(Image.open(export_directory / f"{feature}.png"))
        # The road is a polygon, and tools rasterise its boundary pixels differently.
        assert compute_iou(actual, expected) >= (0.96 if feature == "road" else 1)
    if len(features) > 1:
        with pytest.raises(InputError, match=r": lake, road;.*--class"):
            load_samples(export_directory / tool)


def test_labelme_uses_oriented_image_and_validates_size(tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    Image.fromarray(np.rot90(draw_sheet(300, 400)[0])).save(tmp_path / "a.png", exif=exif)
    rectangle = {"label": "road", "shape_type": "rectangle", "points": [[390, 120], [10, 100]]}
    document = {"shapes": [rectangle], "imageWidth": 400, "imageHeight": 300}
    (tmp_path / "a.json").write_text(json.dumps(document))
    expected = np.zeros((300, 400), bool)
    expected[100:120, 10:390] = True
    assert_array_equal(load_foreground(tmp_path), expected)
    (tmp_path / "a.json").write_text(json.dumps(document | {"imageWidth": 800}))
    with pytest.raises(InputError, match=r"800 x 300.*400 x 300"):
        load_samples(tmp_path)


def test_labelme_rejects_unsupported_shape_type(tmp_path):
    save_image(tmp_path / "a.png", draw_sheet(30, 40)[0])
    annotation = {"label": "road", "shape_type": "spline", "points": [[1, 1], [9, 9]]}
    (tmp_path / "a.json").write_text(json.dumps({"shapes": [annotation]}))
    with pytest.raises(InputError, match=r"a\.json: .*'spline'"):
        load_samples(tmp_path)


@settings(max_examples=30)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=8)), st.integers(1, 3))
def test_coco_rle_round_trips_and_rejects_size_mismatch(expected, extra_row_count):
    # COCO runs start with background: prepend a background pixel, then decrement the first run.
    run_lengths = [len(list(run)) for _, run in groupby([False, *expected.T.ravel()])]
    run_lengths[0] -= 1
    height, width = expected.shape
    assert_array_equal(coco._decode_rle(run_lengths, height, width), expected)
    with pytest.raises(ValueError):
        coco._decode_rle(run_lengths, height + extra_row_count, width)


def test_evaluate_lists_unused_classes(red_segmenter, export_directory):
    actual = mapsam_edge.evaluate(red_segmenter, export_directory / "labelme", classes=["road"])
    assert actual["other_classes"] == ["lake"] and actual["iou"] > 0.9  # Public keys
