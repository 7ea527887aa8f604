"""The options of `train` and `evaluate` that control how labels are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath


class LabelKeywords(TypedDict, total=False):
    """Keyword arguments that control how labels are read.

    Attributes:
        labels: A directory of masks or of results, one mask, a GIS vector file, or an annotation
            tool's export. Required if `data` contains only images.
        layer: The GeoPackage layer that contains the labels.
        classes: The classes to merge into the feature, by name, index or #RRGGBB.
        class_field: The attribute field that contains each geometry's class.
        feature_colour: "white" or "black": the foreground colour of ambiguous masks.
        line_width: The width in pixels of vector lines, and the minimum width of lines in masks.
        area: Polygons or a mask of the labelled area.
        area_layer: The layer that contains the labelled area, in `area` or else in `labels`.
        whole_sheet: Treat every sheet as fully labelled, even where it has no geometry.
        white_level: The pixel value of white, for scans whose value range is ambiguous.
        crs: The coordinate reference system of scans that declare none.
        ppi: The scan resolution, overriding the files' metadata.
    """

    labels: StrPath | None
    layer: str | None
    classes: Sequence[str]
    class_field: str | None
    feature_colour: str | None
    line_width: float | None
    area: StrPath | None
    area_layer: str | None
    whole_sheet: bool
    white_level: float | None
    crs: str | None
    ppi: float | None


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """`LabelKeywords`, with defaults and validation."""

    labels: StrPath | None = None
    layer: str | None = None
    classes: Sequence[str] = ()
    class_field: str | None = None
    feature_colour: str | None = None
    line_width: float | None = None
    area: StrPath | None = None
    area_layer: str | None = None
    whole_sheet: bool = False
    white_level: float | None = None
    crs: str | None = None
    ppi: float | None = None

    def __post_init__(self) -> None:
        if self.feature_colour not in (None, "white", "black"):
            raise InputError(f"--feature-colour must be white or black; got {self.feature_colour}.")
        if self.line_width is not None and not 0 < self.line_width <= 1000:
            requirement = "--line-width must be greater than 0 and at most 1,000 pixels"
            raise InputError(f"{requirement}; got {self.line_width}.")
        if self.area_layer and not (self.area or self.labels):
            raise InputError(f"--area-layer {self.area_layer} requires --area or --labels.")
