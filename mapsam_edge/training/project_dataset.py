"""A dataset from a studio project's completed regions, which rereads only changed regions."""

from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from mapsam_edge.labels.base import raise_if_errors
from mapsam_edge.labels.formats.studio import build_region_pair
from mapsam_edge.labels.loader import LabelledSheet, compute_median_ppi, read_labels
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.project.project import Project
from mapsam_edge.project.snapshot import AnnotationRegion, LabelSnapshot
from mapsam_edge.training.dataset import TrainingDataset
from mapsam_edge.training.split import is_validation_region
from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import hash_json
from mapsam_runtime.model import Model
from mapsam_runtime.sheets.source import ReadOptions, Strip, Window


class ProjectDatasetLoader:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._strips: dict[tuple[str, Window, str], Strip] = {}
        self._sheets: dict[str, LabelledSheet] = {}  # By region hash

    def prefetch_regions(self, snapshot: LabelSnapshot) -> None:
        """Decode regions while the user draws: decoding the bottom of a large JPEG is slow."""
        for region in snapshot.regions:
            with suppress(SheetError):
                self._read_strip(snapshot, region)

    def load_dataset(self, snapshot: LabelSnapshot) -> TrainingDataset | None:
        """Return the dataset at the working scale, or None if it would have no foreground."""
        raise_if_errors(snapshot.errors)
        completed_regions = [region for region in snapshot.regions if region.completed_features]
        regions = {_hash_region(snapshot, region): region for region in completed_regions}
        for key in [key for key in regions if key not in self._sheets]:
            pair = build_region_pair(self._project, snapshot, regions[key])
            (self._sheets[key],) = read_labels([pair], LabelOptions())
        self._sheets = {key: self._sheets[key] for key in regions}
        train_keys = {key for key in regions if not is_validation_region(regions[key], snapshot)}
        classes = {name for key in train_keys for name in self._sheets[key].class_masks}
        if not (features := [feature for feature in snapshot.features if feature.name in classes]):
            return None

        geometry_types = {feature.name: feature.geometry_type for feature in features}
        model = Model(tuple(geometry_types), TILE_SIZES, compute_median_ppi(self._sheets.values()))
        dataset = TrainingDataset(model, [], geometry_types=geometry_types)
        for key, sheet in self._sheets.items():
            feature_names = regions[key].completed_features
            selection = [{name} if name in feature_names else None for name in model.features]
            if any(selection):
                scale = sheet.select_scale(model, LabelOptions())
                strip = self._read_strip(snapshot, regions[key])
                samples = dataset.train_samples if key in train_keys else dataset.validation_samples
                samples.append(replace(sheet, feature_classes=selection).read_sample(scale, strip))
        return replace(dataset.to_working_scale(None), key=hash_json(sorted(regions)))

    def _read_strip(self, snapshot: LabelSnapshot, region: AnnotationRegion) -> Strip:
        source = build_region_pair(self._project, snapshot, region).source
        key = region.page.name, region.window, repr(source.signature)
        if key not in self._strips:
            sheet = source.open_page(region.page.page_number, ReadOptions())
            (self._strips[key],) = sheet.read_windows([region.window])
        return self._strips[key]


def _hash_region(snapshot: LabelSnapshot, region: AnnotationRegion) -> str:
    """The hash is stored with the incremental model, so the hashed text must not change."""
    labels = []
    for feature in snapshot.features:
        if feature.name in region.completed_features:
            text = "Feature(name={!r}, kind='{}', width={!r})".format(*structs.astuple(feature))
            geometries = snapshot.find_region_geometries(region, feature)
            labels.append([text, [label.geometry.wkb_hex for label in geometries]])
    return hash_json([region.page.name, region.outline.wkb_hex, region.perceptual_hash, labels])
