"""Raster labels: mask images."""

import math
from pathlib import Path
from typing import override

import numpy as np

from mapsam_edge.labels.base import Label, LabelMasks
from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.arrays import Mask
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.class_tables import find_class_table
from mapsam_runtime.sheets.mask_classes import UNLABELLED, ClassMask, MaskSet
from mapsam_runtime.sheets.mask_image import MaskImage
from mapsam_runtime.sheets.source import Sheet


class MaskCollection:
    """Masks that share one class encoding. `table_directories` may contain the class table."""

    def __init__(self, paths: list[Path], table_directories: list[Path]) -> None:
        self._paths, self._table_directories = paths, table_directories
        self._images: dict[Path, MaskImage | SheetError] = {}
        self._mask_set: MaskSet | None = None
        self.declared_classes: set[str] = set()

    def classify_image(self, path: Path, feature_colour: str | None) -> ClassMask:
        if self._mask_set is None:
            self._images = self._images or {file: _try_open_mask(file) for file in self._paths}
            images = [image for image in self._images.values() if isinstance(image, MaskImage)]
            class_table = find_class_table(self._table_directories)
            self._mask_set = MaskSet(images, class_table, feature_colour)
            self.declared_classes = class_table.class_names if class_table else set()
        if isinstance(image := self._images[path], SheetError):
            raise image
        return self._mask_set.classify_image(image)


class RasterLabel(Label):
    def __init__(self, path: Path, collection: MaskCollection) -> None:
        self.path, self._collection = path, collection

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        class_mask = self._collection.classify_image(self.path, options.feature_colour)
        mask_source, image_source = class_mask.image.sheet.source, sheet.source
        has_same_size = mask_source.signature.size == image_source.signature.size
        if has_same_size and mask_source.sha256 == image_source.sha256:
            raise SheetError(
                f"{self.path}: the mask is identical to the image; name the label file "
                f"{self.path.stem}_mask.png, or store the masks in a separate directory."
            )
        class_ids = np.vstack(list(class_mask.read_class_strips(sheet)))
        masks = {name: class_ids == index for index, name in enumerate(class_mask.class_names, 1)}
        if options.line_width:
            masks = {name: _widen_lines(mask, options.line_width) for name, mask in masks.items()}
        ignore_mask, declared_classes = class_ids == UNLABELLED, self._collection.declared_classes
        annotated_classes = declared_classes if len(declared_classes) > 1 else None
        return LabelMasks(masks, ignore_mask if ignore_mask.any() else None, annotated_classes)


class PerFeatureLabel(Label):
    """One binary mask per annotated feature. Unlike classes in one mask, features may overlap."""

    def __init__(self, labels: dict[str, RasterLabel]) -> None:
        self._labels, self.path = labels, next(iter(labels.values())).path

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        merged_masks = LabelMasks(annotated_classes=set(self._labels))
        for feature, label in self._labels.items():
            masks = label.read_masks(sheet, options)
            if len(masks.class_masks) > 1:
                raise SheetError(
                    f"{label.path}: the mask has the classes {', '.join(masks.class_masks)}; "
                    f"a mask in the directory {feature} must contain only that feature."
                )
            for mask in masks.class_masks.values():
                merged_masks.add_mask(feature, mask)
            if masks.ignore_mask is not None:
                merged_masks.add_mask("void", masks.ignore_mask)  # One of `UNLABELLED_NAMES`
        return merged_masks


def _widen_lines(mask: Mask, line_width: float) -> Mask:
    """Dilate lines that are narrower than `line_width` pixels. Wider regions are unchanged."""
    from scipy import ndimage
    from skimage.morphology import skeletonize

    radius = math.floor(line_width / 2)
    disc_kernel = np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= line_width / 2
    thin_skeleton = skeletonize(mask) & ~ndimage.binary_opening(mask, disc_kernel)
    widened_mask: Mask = mask | ndimage.binary_dilation(thin_skeleton, disc_kernel)
    return widened_mask


def _try_open_mask(path: Path) -> MaskImage | SheetError:
    try:
        return MaskImage(path)
    except SheetError as error:
        return error
