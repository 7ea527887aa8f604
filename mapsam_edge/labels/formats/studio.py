"""Labels from the completed annotation regions of a studio project."""

from typing import override

import numpy as np
import shapely
from PIL import Image

from mapsam_edge.labels.base import ImageLabelPair, Label, LabelMasks, raise_if_errors
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.rasterisation import rasterise_geometries
from mapsam_edge.project.label_store import LabelStore
from mapsam_edge.project.project import Feature, Project, resolve_path
from mapsam_edge.project.snapshot import AnnotationRegion, LabelSnapshot
from mapsam_runtime.arrays import Mask, Pixels
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.sheets.source import Sheet

_HASH_SIZE = 16  # The side length of the greyscale thumbnail, in pixels
# Two hashes match if either limit is met. Correlation is undefined for a uniform image.
_MIN_CORRELATION, _MAX_GREY_DIFFERENCE = 0.9, 6


def find_completed_pairs(project: Project) -> list[ImageLabelPair]:
    snapshot = LabelStore(project).read_snapshot()
    raise_if_errors(snapshot.errors)
    if regions := [region for region in snapshot.regions if region.completed_features]:
        return [build_region_pair(project, snapshot, region) for region in regions]
    detail = "no annotation region is completed; complete at least one in the studio."
    raise InputError(detail, path=project.directory)


def build_region_pair(
    project: Project, snapshot: LabelSnapshot, region: AnnotationRegion
) -> ImageLabelPair:
    source = create_source(resolve_path(project.scan_root, region.page.relative_path))
    label = RegionLabel(project, snapshot, region)
    return ImageLabelPair(source, label, region.page.page_number, region.is_user_selected)


def compute_perceptual_hash(pixels: Pixels) -> str:
    """Return a hexadecimal thumbnail, which unlike a checksum is stable under re-encoding."""
    grey_image = Image.fromarray(pixels).convert("L")
    return grey_image.resize((_HASH_SIZE, _HASH_SIZE), Image.Resampling.BOX).tobytes().hex()


class RegionLabel(Label):
    def __init__(self, project: Project, snapshot: LabelSnapshot, region: AnnotationRegion) -> None:
        self.path, self.region, self._snapshot = project.labels_path, region, snapshot

    @property
    def label_valid_mask(self) -> Mask:
        return rasterise_geometries(np.array([self.region.outline]), self.region.window, None)

    def rasterise_feature(self, feature: Feature) -> Mask:
        labels = self._snapshot.find_region_geometries(self.region, feature)
        geometries = np.array([label.geometry for label in labels], object)
        geometries = shapely.make_valid(geometries, method="structure")
        return rasterise_geometries(geometries, self.region.window, feature.line_width)

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        self.validate_shape(sheet.shape)
        feature_names = self.region.completed_features
        features = [feature for feature in self._snapshot.features if feature.name in feature_names]
        masks = {feature.name: self.rasterise_feature(feature) for feature in features}
        return LabelMasks(masks, ~self.label_valid_mask, set(masks), self.region.window)

    def validate_shape(self, shape: tuple[int, int]) -> None:
        if shape != self.region.page.shape:
            raise self._build_error("restore the scan, or discard its regions in the studio")

    @override
    def validate_pixels(self, pixels: Pixels) -> None:
        if not self.region.perceptual_hash:  # The region was created in a GIS.
            return
        stored_hash = list(bytes.fromhex(self.region.perceptual_hash))
        actual_hash = list(bytes.fromhex(compute_perceptual_hash(pixels)))
        if np.abs(np.subtract(stored_hash, actual_hash)).max() > _MAX_GREY_DIFFERENCE:
            has_variance = np.ptp(stored_hash) and np.ptp(actual_hash)
            if not has_variance or np.corrcoef(stored_hash, actual_hash)[0, 1] <= _MIN_CORRELATION:
                raise self._build_error("check its regions in the studio, and complete them again")

    def _build_error(self, hint: str) -> SheetError:
        detail = f"the scan differs from the labelled scan; {hint}."
        return SheetError(detail, path=self.region.page.name)
