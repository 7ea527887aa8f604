"""The samples of a run, and the scale that they share."""

import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import structs

from mapsam_edge.labels import features, geometry_stats, layouts
from mapsam_edge.labels.loader import LabelledSheet, compute_median_ppi, read_labels, read_samples
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.provenance import Provenance, build_provenance
from mapsam_edge.labels.sample import Sample
from mapsam_edge.project.project import find_project
from mapsam_edge.training.events import ValidationSource
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.model import GeometryType, Model

# Conditions for the working scale 0.5. Lengths are in pixels of the scans.
_MIN_FEATURE_WIDTH = 32  # A narrower feature is identified by detail that downsampling blurs.
_MIN_IMAGE_SIZE = 448  # A smaller image would not fill a tile.
_NARROW_GAP_WIDTH = 4  # Downsampling closes a gap of up to this width,
_MAX_MERGED_FRACTION = 0.1  # which may merge at most this fraction of the polygons.


@dataclass(frozen=True)
class TrainingDataset:
    model: Model
    train_samples: list[Sample]
    validation_samples: list[Sample] = field(default_factory=list)
    validation_source: ValidationSource = ValidationSource.NONE
    sheets: list[LabelledSheet] = field(default_factory=list)  # One per training sample
    background_classes: list[str] = field(default_factory=list)  # Classes in no feature
    geometry_types: dict[str, GeometryType] = field(default_factory=dict)  # Declared by the user
    full_dataset: Self | None = None  # With `TEMPORARY_HOLDOUT`, the dataset before the split
    key: str = ""  # For a studio project, the hash of its labels

    def to_working_scale(self, downsample_factor: int | None) -> Self:
        """Measure any missing geometry statistics, then downsample. None selects the factor."""
        if not (stats := self.model.geometry_stats):
            geometry_types = [self.geometry_types.get(name) for name in self.model.features]
            stats = geometry_stats.measure_feature_stats(self.train_samples, geometry_types)
        factor = downsample_factor or select_downsample_factor(self.train_samples)
        return replace(
            self,
            model=structs.replace(self.model, downsample_factor=factor, geometry_stats=stats),
            train_samples=downsample_samples(self.train_samples, factor),
            validation_samples=downsample_samples(self.validation_samples, factor),
        )

    @property
    def provenance(self) -> Provenance:
        return build_provenance((self.full_dataset or self).sheets)

    @property
    def foreground_fractions(self) -> list[float]:
        """For each feature, the foreground's fraction of the area labelled for it."""
        foreground_counts = sum(sample.foreground.sum((0, 1)) for sample in self.train_samples)
        valid_counts = sum(sample.label_valid_mask.sum((0, 1)) for sample in self.train_samples)
        return list(foreground_counts / np.maximum(valid_counts, 1))

    @property
    def checksum(self) -> int:
        checksum = 0
        for sample in self.train_samples + self.validation_samples:
            for array in (sample.pixels, sample.label, sample.label_valid_mask):
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


def downsample_samples(samples: Sequence[Sample], downsample_factor: int) -> list[Sample]:
    return [sample.downsample_by(downsample_factor) for sample in samples]


def select_downsample_factor(samples: Sequence[Sample]) -> int:
    """Return 2 if every feature is wide, well separated polygons, and otherwise 1."""
    if np.median([min(sample.shape) for sample in samples]) < _MIN_IMAGE_SIZE:
        return 1
    for index in range(samples[0].label.shape[2]):
        masks = [sample.select_feature(index).foreground[..., 0] for sample in samples]
        if geometry_stats.estimate_width(masks) < _MIN_FEATURE_WIDTH:
            return 1
        if geometry_stats.compute_merged_fraction(masks, _NARROW_GAP_WIDTH) > _MAX_MERGED_FRACTION:
            return 1
    return 2


def load_dataset(
    data_paths: Sequence[StrPath],
    validation_path: StrPath | None,
    model: Model,
    options: LabelOptions,
    adopt_scale: bool,
) -> TrainingDataset:
    """Read the labels at full scale. If `model.features` is empty, infer it from the labels.

    With `adopt_scale`, a model without a scale takes the median scale of the training files.
    """
    label_sets: list[features.LabelSet] = []
    validation_pair_ids: set[int] = set()
    geometry_types: dict[str, GeometryType] = {}
    for data_path in data_paths:
        for directory in layouts.find_feature_directories(data_path):
            pairs = layouts.require_pairs(directory, "train", options.labels)
            if validation_path is None:  # Read with the training split, as it may lack a class.
                validation_pairs = layouts.find_pairs(directory, "val", options.labels) or []
                validation_pair_ids.update(map(id, validation_pairs))
                pairs = pairs + validation_pairs
            sheets = read_labels(pairs, options)
            label_sets.append(features.LabelSet(Path(directory).resolve().stem, sheets))
            if project := find_project(Path(options.labels or directory)):
                for feature in project.settings.features:
                    geometry_types[feature.name] = feature.geometry_type
    declared_names = tuple(geometry_types) if len(geometry_types) == 1 else ()
    names = model.features or declared_names or features.infer_feature_names(label_sets, options)
    model = structs.replace(model, features=names, ppi=model.ppi or options.ppi)
    sheets = features.assign_features(label_sets, names, options)
    train_sheets = [sheet for sheet in sheets if id(sheet.pair) not in validation_pair_ids]
    validation_sheets = [sheet for sheet in sheets if id(sheet.pair) in validation_pair_ids]
    for index, name in enumerate(names):
        if not any(sheet.has_foreground(index) for sheet in train_sheets):
            raise InputError(
                f"{label_sets[0].sheets[0].pair.label.path}: neither this nor any other label has "
                f"foreground for {name}; use white for foreground, or check that vector labels "
                "intersect the sheet."
            )
    if validation_path is not None:
        pairs = layouts.find_pairs(validation_path, "val", None) or []
        pairs = pairs or layouts.require_pairs(validation_path, "test", None)
        unclipped_options = replace(options, area=None, area_layer=None)
        sheets = read_labels(pairs, unclipped_options)
        label_set = features.LabelSet(Path(validation_path).resolve().stem, sheets)
        validation_sheets = features.assign_features([label_set], names, unclipped_options)
    # A validation set without foreground cannot rank weights.
    if not any(sheet.has_foreground(i) for sheet in validation_sheets for i in range(len(names))):
        validation_sheets = []
    if adopt_scale:
        model = _infer_model_scale(model, train_sheets, options)
    return TrainingDataset(
        model,
        read_samples(train_sheets, model, options),
        read_samples(validation_sheets, model, options),
        ValidationSource.VALIDATION_SET if validation_sheets else ValidationSource.NONE,
        train_sheets,
        features.list_unused_classes(train_sheets),
        geometry_types,
    )


def _infer_model_scale(model: Model, sheets: list[LabelledSheet], options: LabelOptions) -> Model:
    model = structs.replace(model, ppi=model.ppi or compute_median_ppi(sheets))
    pixel_sizes = []  # Metres
    for entry in [entry for entry in sheets if entry.sheet.georeferencing.crs][:20]:
        if pixel_size := entry.sheet.georeferencing.compute_metres_per_pixel(*entry.sheet.shape):
            pixel_sizes.append(pixel_size / entry.select_scale(model, options).mean)
    median_size = statistics.median(pixel_sizes) if pixel_sizes else None
    return structs.replace(model, metres_per_pixel=median_size)
