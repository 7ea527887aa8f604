"""Dataset directory layouts, and the errors that are reported before training starts."""

import numpy as np
import pytest

import mapsam_edge
from mapsam_edge.labels.base import raise_if_errors
from mapsam_edge.labels.layouts import find_pairs, require_pairs
from mapsam_runtime.errors import InputError
from tests.helpers import draw_sheet
from tests.labels.label_helpers import save_image, write_dataset

PIXELS, MASK = draw_sheet(300, 200)


@pytest.mark.parametrize(
    ("image_directory", "mask_directory"),
    [
        ("train", "annotation/train"),
        ("train/images", "train/labels"),
        ("Images/train", "Masks/train"),
        ("training", "training"),
    ],
)
def test_require_pairs_supports_split_layouts(tmp_path, image_directory, mask_directory):
    image_path = save_image(tmp_path / image_directory / "a.b.JPG", PIXELS)
    mask_path = save_image(tmp_path / mask_directory / "A.b_mask.png", MASK)
    (tmp_path / image_directory / "Thumbs.db").touch()
    (actual,) = require_pairs(tmp_path, "train", None)
    assert (actual.source.path, actual.label.path) == (image_path, mask_path)


def test_find_pairs_returns_no_validation_split_for_unsplit_dataset(tmp_path):
    write_dataset(tmp_path, PIXELS, MASK)
    assert find_pairs(tmp_path, "val", None) is None
    assert [len(find_pairs(tmp_path, split, None)) for split in ("train", "test")] == [1, 1]


def test_train_reports_label_errors_before_loading_base_weights(tmp_path):
    def assert_rejected(pattern):
        with pytest.raises(InputError, match=pattern):
            mapsam_edge.train(tmp_path, tmp_path / "model.pt", base="missing.pth")

    assert_rejected(r"'train'.*--labels")
    for stem in "ab":
        save_image(tmp_path / f"images/{stem}.png", PIXELS)
    save_image(tmp_path / "masks/a.png", MASK[:100])
    assert_rejected(r"b\.png: .*no label")
    save_image(tmp_path / "masks/b.png", MASK * np.uint8(1) + np.uint8(np.arange(200) > 100))
    assert_rejected(r"a\.png: .*200 x 100 px")
    save_image(tmp_path / "masks/a.png", MASK)
    assert_rejected(r"b\.png: .*\d classes")
    for stem in "ab":
        save_image(tmp_path / f"masks/{stem}.png", np.zeros_like(MASK))
    assert_rejected(r"masks.a\.png: .*foreground")


def test_raise_if_errors_lists_ten_unique_messages():
    raise_if_errors([])
    with pytest.raises(InputError) as exc_info:
        raise_if_errors(list("aabcdefghijklm"))
    *actual, summary = str(exc_info.value).splitlines()
    assert actual == list("abcdefghij") and "3" in summary
