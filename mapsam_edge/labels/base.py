"""The interface that every label format implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely

from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.rasterisation import explode_geometries, rasterise_geometries
from mapsam_runtime.arrays import Array, Mask, Pixels
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.sheets.class_tables import BACKGROUND_NAMES, UNLABELLED_NAMES
from mapsam_runtime.sheets.source import Sheet, Source, Window

_MAX_REPORTED_ERRORS = 10


@dataclass
class LabelMasks:
    """The labels of one image, on its stored pixel grid."""

    class_masks: dict[str, Mask] = field(default_factory=dict)
    ignore_mask: Mask | None = None  # True where the image is not labelled
    # The classes that were annotated, present or not. None means all classes of the `LabelSet`.
    annotated_classes: set[str] | None = None
    window: Window | None = None  # Set if the masks cover only this window of the image
    geometry_bounds: Array | None = None  # (left, top, right, bottom) of all vector labels
    is_explicitly_empty: bool = False

    def add_mask(self, class_name: str, mask: Mask) -> None:
        masks = self.class_masks
        if class_name.lower() in UNLABELLED_NAMES:
            self.ignore_mask = mask if self.ignore_mask is None else self.ignore_mask | mask
        elif class_name.lower() in BACKGROUND_NAMES:  # Background erases existing classes.
            self.class_masks = {name: class_mask & ~mask for name, class_mask in masks.items()}
        else:
            masks[class_name] = masks[class_name] | mask if class_name in masks else mask

    def add_geometries(
        self, class_name: str, geometries: Array, sheet: Sheet, line_width: float | None, path: Path
    ) -> None:
        """`geometries` are in the pixel coordinates of `sheet`. `path` is the label file."""
        geometries = geometries[~shapely.is_empty(geometries)]
        if not line_width and (shapely.get_dimensions(explode_geometries(geometries)) < 2).any():
            raise SheetError("the labels contain lines; set --line-width, in pixels.", path=path)
        mask = rasterise_geometries(geometries, Window(0, 0, *sheet.shape), line_width)
        self.add_mask(class_name, mask)
        if len(geometries):
            bounds = [shapely.total_bounds(geometries)]
            bounds += [] if self.geometry_bounds is None else [self.geometry_bounds]
            self.geometry_bounds = np.concatenate([np.min(bounds, 0)[:2], np.max(bounds, 0)[2:]])


class Label(ABC):
    """The labels of one image. Construction is cheap; `read_masks` may raise `SheetError`."""

    path: Path
    is_from_gis = False  # If True, only `--area` defines which part of the sheet is labelled.

    @abstractmethod
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks: ...

    def validate_pixels(self, pixels: Pixels) -> None:  # noqa: B027
        """Raise `SheetError` if the format stores an image hash that `pixels` do not match."""


@dataclass(frozen=True)
class ImageLabelPair:
    source: Source
    label: Label
    page: int | None = None  # Set only if the label specifies a page
    is_training_only: bool = False  # True for a correction, which is never used for validation


def raise_if_errors(messages: list[str]) -> None:
    messages = list(dict.fromkeys(messages))
    if len(messages) > _MAX_REPORTED_ERRORS:
        messages[_MAX_REPORTED_ERRORS:] = [f"And {len(messages) - _MAX_REPORTED_ERRORS} more."]
    if messages:
        raise InputError("\n".join(messages))
