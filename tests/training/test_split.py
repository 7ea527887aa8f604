import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.training import split
from mapsam_edge.training.dataset import load_dataset
from mapsam_runtime.model import Model


def collect_labelled_ids(samples):
    return np.concatenate([sample.pixels[sample.label_valid_mask] for sample in samples])


@settings(max_examples=20)
@given(
    st.integers(0, 2**32),
    st.lists(st.tuples(*[st.integers(200, 700)] * 2), min_size=1, max_size=13),
)
def test_split_samples_partitions_labelled_pixels(seed, shapes):
    rng, samples, pixel_count = np.random.default_rng(seed), [], 0
    for height, width in shapes:
        pixel_ids = pixel_count + np.arange(height * width).reshape(height, width, 1)
        pixel_count += pixel_ids.size
        label = (rng.random(pixel_ids.shape) < rng.uniform(0.01, 0.3)) * np.uint8(255)
        samples.append(Sample("", pixel_ids, label, rng.random(label.shape) < 0.9))

    expected = collect_labelled_ids(samples)
    train_samples, holdout_samples = split.split_samples(samples)
    np.testing.assert_array_equal(
        np.sort(collect_labelled_ids(train_samples + holdout_samples)), expected
    )
    np.testing.assert_array_equal(collect_labelled_ids(samples), expected)
    assert 0.01 < len(collect_labelled_ids(holdout_samples)) / len(expected) < 0.4
    assert any(sample.foreground.any() for sample in holdout_samples)


def test_split_samples_keeps_feature_in_single_window():
    label = np.zeros((224, 224, 1), np.uint8)
    label[:20, :20] = 255
    assert split.split_samples([Sample("a", label, label, label >= 0)])[1] == []


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_split_samples_keeps_most_of_rare_feature(seed):
    rng, samples = np.random.default_rng(seed), []
    for index in range(10):
        label = np.zeros((224, 224, 3), np.uint8)
        label[:, rng.integers(224), 0] = 255
        if index < 2:
            label[rng.integers(224), :, index + 1] = 255
        samples.append(Sample(str(index), label, label, label >= 0))
    train_samples, holdout_samples = split.split_samples(samples)
    total_counts = sum(sample.foreground.sum((0, 1)) for sample in samples)
    training_counts = sum(sample.foreground.sum((0, 1)) for sample in train_samples)
    assert holdout_samples and (training_counts >= 0.7 * total_counts).all()


@settings(max_examples=50)
@given(
    arrays(int, st.integers(2, 60), elements=st.integers(0, 9)).filter(
        lambda counts: np.count_nonzero(counts) > 1
    )
)
def test_select_validation_indices_leaves_foreground_on_both_sides(foreground_counts):
    actual = split.select_validation_indices(foreground_counts[:, None], np.ones(1))
    assert foreground_counts[actual].any() and foreground_counts.argmax() not in actual
    assert len(set(actual)) == len(actual) <= len(foreground_counts) / 10 + 1


def test_split_dataset_excludes_training_data_of_initial_model(unsplit_directory, monkeypatch):
    monkeypatch.setattr(split, "MIN_PERMANENT_HOLDOUT_PIXELS", 0)
    model = Model(("blobs",), TILE_SIZES)
    dataset = load_dataset([unsplit_directory], None, model, LabelOptions(), True)
    expected = split.split_dataset(dataset, None)
    actual = split.split_dataset(dataset, expected.provenance)
    expected_names = {sample.name for sample in expected.validation_samples}
    assert (
        expected_names and {sample.name for sample in actual.validation_samples} == expected_names
    )
    assert not split.split_dataset(dataset, dataset.provenance).validation_samples
    assert not split.split_dataset(dataset, []).validation_samples
