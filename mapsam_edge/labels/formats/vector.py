"""Vector labels from a GIS: GeoPackage, shapefile or GeoJSON."""

from pathlib import Path
from typing import override

import numpy as np

from mapsam_edge.labels.base import Label, LabelMasks
from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.source import Sheet

DEFAULT_CLASS = "shapes"  # Public name of the single class if `--class-field` is not set


class VectorLabel(Label):
    is_from_gis = True

    def __init__(self, path: Path) -> None:
        self.path = path

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        from mapsam_runtime.sheets.vector_layer import intersects_sheet, read_vector_layer

        layer = read_vector_layer(self.path, options.layer, "--layer")
        geometries = layer.to_sheet_pixels(sheet)
        class_names = np.full(len(geometries), DEFAULT_CLASS)
        if options.class_field:
            class_names = self._read_class_names(layer.fields, options.class_field)
        # An empty file with the image's name labels the whole image as background.
        has_image_name = self.path.stem.startswith(Path(sheet.source.name).stem)
        masks = LabelMasks(is_explicitly_empty=has_image_name and not len(geometries))
        is_on_sheet = intersects_sheet(geometries, sheet)
        for class_name in np.unique(class_names[is_on_sheet]).tolist():
            class_geometries = geometries[is_on_sheet & (class_names == class_name)]
            masks.add_geometries(class_name, class_geometries, sheet, options.line_width, self.path)
        return masks

    def _read_class_names(self, fields: dict[str, Array], class_field: str) -> Array:
        if class_field not in fields:
            detail = f"--class-field must be a field of the layer ({', '.join(fields) or 'none'})"
            raise SheetError(f"{detail}; got {class_field!r}.", path=self.path)
        field_values = fields[class_field]
        class_names = np.array([str(value).strip().removesuffix(".0") for value in field_values])
        if null_count := int(np.isin(class_names, ["", "None", "nan"]).sum()):
            detail = f"{null_count} geometries have a null {class_field!r}; set a class for each."
            raise SheetError(detail, path=self.path)
        return class_names
