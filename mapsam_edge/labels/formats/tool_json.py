"""The base class and parsing functions shared by the JSON formats of annotation tools."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, override

import numpy as np
import shapely

from mapsam_edge.labels.base import Label, LabelMasks
from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import InputError, SheetError, describe_cause
from mapsam_runtime.files import read_file
from mapsam_runtime.sheets.source import Sheet

type Annotation = tuple[str, Any]  # A class name, and a geometry or a mask on the oriented image


class ToolLabel(Label):
    @abstractmethod
    def parse_annotations(self, sheet: Sheet) -> Iterator[Annotation]:
        """Yield annotations in drawing order. Raise `ValueError` for malformed content."""

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        from mapsam_runtime.sheets.vector_layer import to_stored_grid

        try:
            annotations = list(self.parse_annotations(sheet))
        except (ValueError, LookupError, TypeError, OSError, shapely.errors.ShapelyError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else describe_cause(error)
            detail = f"the labels of {sheet.source.name} are invalid ({reason}); export them again."
            raise SheetError(detail, path=self.path) from error
        masks = LabelMasks()
        # Batch consecutive annotations of one class, since each rasterisation covers a whole sheet.
        groups = groupby(annotations, lambda item: (item[0], isinstance(item[1], np.ndarray)))
        for (class_name, is_mask), group in groups:
            masks_or_geometries = [value for _, value in group]
            if is_mask:
                oriented_mask = np.logical_or.reduce(masks_or_geometries)
                masks.add_mask(class_name, sheet.orientation.to_stored(oriented_mask))
            else:
                geometries = to_stored_grid(np.array(masks_or_geometries, object), sheet)
                masks.add_geometries(class_name, geometries, sheet, options.line_width, self.path)
        return masks

    def validate_image_size(self, width: object, height: object, sheet: Sheet) -> None:
        """Raise `SheetError` if the file declares a size other than that of the oriented sheet."""
        sheet_size = sheet.orientation.get_oriented_shape(sheet.shape)[::-1]
        if width and height and (float(str(width)), float(str(height))) != sheet_size:
            raise SheetError(
                f"{self.path}: the declared image size is {width} x {height} px, but "
                f"{sheet.source.name} is {sheet_size[0]} x {sheet_size[1]}; use the labelled image."
            )


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_file(path))
    except (ValueError, OSError, RecursionError) as error:
        detail = f"the file cannot be read as JSON ({describe_cause(error)}); export it again."
        raise InputError(detail, path=path) from error


def parse_points(coordinates: Any) -> Array:
    points = np.array(coordinates, float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    return points
