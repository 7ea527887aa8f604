"""Holding out validation data: labelled windows, pseudo-labelled patches and studio regions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product, starmap

import numpy as np

from mapsam_edge.labels.provenance import Provenance, exclude_training_sheets
from mapsam_edge.labels.sample import Sample
from mapsam_edge.project.snapshot import AnnotationRegion, LabelSnapshot
from mapsam_edge.training.dataset import TrainingDataset
from mapsam_edge.training.events import ValidationSource
from mapsam_edge.training.sampling import count_valid_pixels
from mapsam_runtime.arrays import Array

MIN_PERMANENT_HOLDOUT_PIXELS = 25 * 224**2  # With fewer labelled pixels, the holdout is temporary.
_HOLDOUT_INTERVAL = 10
_MIN_POSITIVE_WINDOWS = 5  # A feature in fewer windows is not held out.
_WINDOW_SIZES = (None, 448, 224, 112, 56)  # Tried in order; None is the whole image.
_TRAINING_REGIONS_PER_HOLDOUT = 4


def split_dataset(dataset: TrainingDataset, provenance: Provenance | None) -> TrainingDataset:
    """Hold out about a tenth of the labels, unless there is a validation set.

    `provenance` lists the initial model's training data, which is never held out. It is None
    without an initial model, and empty if that data is unknown.
    """
    if dataset.validation_samples or provenance == []:
        return dataset
    unseen_sheets = exclude_training_sheets(dataset.sheets, provenance or [])
    eligible_ids = {id(sheet) for sheet in unseen_sheets if not sheet.pair.is_training_only}
    indices = [index for index, sheet in enumerate(dataset.sheets) if id(sheet) in eligible_ids]
    masked_samples, holdout = split_samples([dataset.train_samples[index] for index in indices])
    if not holdout:
        return dataset
    samples = dict(enumerate(dataset.train_samples))
    samples.update(zip(indices, masked_samples, strict=True))
    samples = {index: sample for index, sample in samples.items() if sample.label_valid_mask.any()}
    is_temporary = count_valid_pixels(dataset.train_samples) < MIN_PERMANENT_HOLDOUT_PIXELS
    source = ValidationSource.TEMPORARY_HOLDOUT if is_temporary else ValidationSource.HOLDOUT
    return replace(
        dataset,
        train_samples=list(samples.values()),
        sheets=[dataset.sheets[index] for index in samples],
        validation_samples=holdout,
        validation_source=source,
        full_dataset=dataset if is_temporary else None,
    )


def split_samples(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return `samples` with about a tenth of their labels masked out, and that tenth as crops."""
    for window_size in _WINDOW_SIZES if samples else ():
        windows = [
            (index, window)
            for index, sample in enumerate(samples)
            for window in _list_labelled_windows(sample, window_size)
        ]
        crops = [samples[index].crop_window(window) for index, window in windows]
        foreground_counts = np.array([crop.foreground.sum((0, 1)) for crop in crops])
        is_eligible = np.count_nonzero(foreground_counts, 0) >= _MIN_POSITIVE_WINDOWS
        if not crops or not (is_eligible.all() or window_size == _WINDOW_SIZES[-1]):
            continue
        if selected_indices := select_validation_indices(foreground_counts, is_eligible):
            masked_samples = list(samples)
            for index, window in (windows[window_index] for window_index in selected_indices):
                if masked_samples[index] is samples[index]:
                    valid_mask = samples[index].label_valid_mask.copy()
                    masked_samples[index] = replace(samples[index], label_valid_mask=valid_mask)
                masked_samples[index].label_valid_mask[window] = False
            return masked_samples, [crops[window_index] for window_index in selected_indices]
    return list(samples), []


def select_validation_indices(foreground_counts: Array, is_eligible: Array) -> list[int]:
    """Select about a tenth of the rows of `foreground_counts` (groups, features), stratified.

    `is_eligible` (features,) is true for the features whose groups may be selected.
    """
    positive_counts = np.count_nonzero(foreground_counts, 0)
    # A group's stratum is its rarest feature or, if it is empty, the most frequent feature.
    rarest_features = np.where(foreground_counts > 0, positive_counts, np.inf).argmin(1)
    strata = np.where(foreground_counts.any(1), rarest_features, positive_counts.argmax())
    selected_indices: list[int] = []
    for feature_index in np.flatnonzero(is_eligible):
        indices = np.flatnonzero(strata == feature_index)
        counts = foreground_counts[indices, feature_index]
        # Evenly spaced by descending foreground count, and excluding the largest count.
        start_index = max(1, min(int(np.count_nonzero(counts)), _HOLDOUT_INTERVAL) // 2)
        ranked_indices = indices[np.argsort(-counts, kind="stable")]
        selected_indices += ranked_indices[start_index::_HOLDOUT_INTERVAL].tolist()
    return selected_indices


def should_hold_out_region(region: AnnotationRegion, snapshot: LabelSnapshot) -> bool:
    """Hold out one in five proposed regions, if two training regions have each of its features."""
    completed_regions = [other for other in snapshot.regions if other.completed_features]
    training_regions = [other for other in completed_regions if not other.is_validation]
    training_counts = [
        sum(bool(snapshot.find_region_geometries(other, feature)) for other in training_regions)
        for feature in snapshot.features
        if snapshot.find_region_geometries(region, feature)
    ]
    holdout_count = len(completed_regions) - len(training_regions)
    is_holdout_due = len(training_regions) >= 3 + _TRAINING_REGIONS_PER_HOLDOUT * holdout_count
    return min(training_counts, default=0) >= 2 and is_holdout_due and not region.is_user_selected


def is_validation_region(region: AnnotationRegion, snapshot: LabelSnapshot) -> bool:
    """Whether `region` has the stored hold-out flag and overlaps no other region."""
    return region.is_validation and not any(
        other.outline.intersection(region.outline).area
        for other in snapshot.regions
        if other.page is region.page and other is not region
    )


def _list_labelled_windows(sample: Sample, window_size: int | None) -> list[tuple[slice, slice]]:
    """Divide `sample` into equal windows of about `window_size`; return those with labels."""
    edge_counts = [max(1, round(length / (window_size or length))) + 1 for length in sample.shape]
    rows, columns = map(np.linspace, (0, 0), sample.shape, edge_counts)
    row_edges, column_edges = pairwise(map(int, rows)), pairwise(map(int, columns))
    windows = product(starmap(slice, row_edges), starmap(slice, column_edges))
    return [window for window in windows if sample.label_valid_mask[window].any()]
