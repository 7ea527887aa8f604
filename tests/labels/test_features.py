"""The mapping from classes to features, and the images that are annotated for each."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.training.dataset import load_dataset
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import Model, TileSizes
from tests.helpers import draw_sheet
from tests.labels.label_helpers import save_image, write_dataset

PIXELS = draw_sheet(60, 80)[0]
TILE_SIZES = TileSizes.from_fixed_size(64)
HORIZONTAL_MASK, VERTICAL_MASK = np.zeros((2, 60, 80), bool)
HORIZONTAL_MASK[20:30], VERTICAL_MASK[:, 30:40] = True, True
CLASS_IDS = np.where(HORIZONTAL_MASK, 1, VERTICAL_MASK * 2).astype(np.uint8)


def write_labels(directory, mask, class_table=None):
    return write_dataset(directory, PIXELS, mask, class_table=class_table)


def load_labels(directories, *features, **options):
    model = Model(features, TILE_SIZES)
    return load_dataset(directories, None, model, LabelOptions(**options), adopt_scale=True)


def get_annotation_flags(dataset):
    """Return, per sample and feature, whether the sample has any valid label."""
    return [sample.label_valid_mask.any((0, 1)).tolist() for sample in dataset.train_samples]


def test_features_default_to_named_classes(tmp_path):
    directories = [write_labels(tmp_path / "routes", CLASS_IDS, "1 rail/tram\n2 Path\n3 canal")]
    dataset = load_labels(directories)
    assert dataset.model.features == ("Path", "rail-tram")
    assert_array_equal(
        dataset.train_samples[0].foreground, np.dstack([CLASS_IDS == 2, HORIZONTAL_MASK])
    )
    assert load_labels(directories, "path").background_classes == ["rail/tram"]
    assert load_labels(directories, classes=["path", "rail/tram"]).model.features == ("routes",)
    with pytest.raises(InputError, match=r"0\.png: .*canal"):
        load_labels(directories, "path", "canal")
    with pytest.raises(InputError, match=r"0\.png: "):
        load_labels(directories, "canal")
    with pytest.raises(InputError, match=r"--class .*path, canal"):
        load_labels(directories, "path", "canal", classes=["path"])


def test_label_set_annotates_only_its_declared_classes(tmp_path):
    present_path = write_labels(tmp_path / "present", CLASS_IDS, "1 rail\n2 path")
    rail_ids = CLASS_IDS * HORIZONTAL_MASK
    declared_path = write_labels(tmp_path / "declared", rail_ids, "1 rail\n2 path")
    rail_path = write_labels(tmp_path / "single", HORIZONTAL_MASK, "#FFFFFF rail")
    unnamed_path = write_labels(tmp_path / "path", VERTICAL_MASK)
    dataset = load_labels([present_path, declared_path, rail_path, unnamed_path])
    actual = get_annotation_flags(dataset)
    assert actual == [[True, True], [True, True], [False, True], [True, False]]
    with pytest.raises(InputError, match=r"path or rail.*classes\.txt"):
        load_labels([present_path, write_labels(tmp_path / "other", VERTICAL_MASK)])
    with pytest.raises(InputError, match=r": rail;.*--class"):
        load_labels([present_path, rail_path], "path")
    dataset = load_labels([present_path, rail_path], "x", classes=["path", "rail"])
    assert len(dataset.train_samples) == 2


def test_per_feature_masks_may_overlap_or_be_missing(tmp_path):
    for name in "abc":
        save_image(tmp_path / f"images/{name}.png", PIXELS)
    masks = {
        "rail/a": HORIZONTAL_MASK,
        "path/a": VERTICAL_MASK,
        "rail/b": np.zeros_like(HORIZONTAL_MASK),
    }
    for name, mask in masks.items():
        save_image(tmp_path / f"masks/{name}.png", mask)
    with pytest.raises(InputError, match=r"c\.png: .*no label"):
        load_labels([tmp_path])
    (tmp_path / "images/c.png").unlink()
    dataset = load_labels([tmp_path])
    assert_array_equal(
        dataset.train_samples[0].foreground, np.dstack([VERTICAL_MASK, HORIZONTAL_MASK])
    )
    assert get_annotation_flags(dataset) == [[True, True], [False, True]]
    assert [sample.name for sample in load_labels([tmp_path], "path").train_samples] == ["a.png"]


def test_per_feature_report_tiles_load_as_one_dataset(tmp_path):
    write_labels(tmp_path / "rail", HORIZONTAL_MASK, "#FFFFFF rail")
    write_labels(tmp_path / "path", VERTICAL_MASK, "#FFFFFF path")
    assert get_annotation_flags(load_labels([tmp_path])) == [[True, False], [False, True]]


@pytest.mark.parametrize(("model_ppi", "expected_width"), [(None, 80), (300, 40)])
def test_ppi_option_overrides_file_metadata(tmp_path, model_ppi, expected_width):
    write_labels(tmp_path, HORIZONTAL_MASK)
    Image.fromarray(PIXELS).save(tmp_path / "images/0.png", dpi=(150, 150))
    model, options = Model(("x",), TILE_SIZES, model_ppi), LabelOptions(ppi=600)
    dataset = load_dataset([tmp_path], None, model, options, adopt_scale=not model_ppi)
    assert dataset.model.ppi == (model_ppi or 600)
    assert dataset.train_samples[0].shape[1] == expected_width
