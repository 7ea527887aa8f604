"""The LabelMe format: one JSON file per image."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import numpy as np
import shapely
from PIL import Image

from mapsam_edge.labels.formats.tool_json import Annotation, ToolLabel, parse_points, read_json
from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.sheets.source import Sheet


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


class LabelMeLabel(ToolLabel):
    def __init__(self, path: Path) -> None:
        self.path = path

    @override
    def parse_annotations(self, sheet: Sheet) -> Iterator[Annotation]:
        document = read_json(self.path)
        self.validate_image_size(document.get("imageWidth"), document.get("imageHeight"), sheet)
        for annotation in document["shapes"]:
            class_name = str(annotation["label"]).strip()
            points = parse_points(annotation["points"])
            match annotation.get("shape_type") or "polygon":
                case "polygon" | "oriented_rectangle":
                    yield class_name, shapely.Polygon(points)
                case "rectangle":
                    yield class_name, shapely.box(*points.min(0), *points.max(0))
                case "circle":
                    radius = np.linalg.norm(points[1] - points[0])
                    yield class_name, shapely.Point(points[0]).buffer(radius)
                case "line" | "linestrip":
                    yield class_name, shapely.LineString(points)
                case "point" | "points":
                    yield class_name, shapely.MultiPoint(points)
                case "mask":
                    yield class_name, _decode_mask(annotation["mask"], points, sheet)
                case shape_type:
                    raise ValueError(f"the shape_type {shape_type!r} is not supported")


def _decode_mask(base64_png: str, corners: Array, sheet: Sheet) -> Mask:
    mask = Image.new("L", sheet.orientation.get_oriented_shape(sheet.shape)[::-1])
    crop = Image.open(io.BytesIO(base64.b64decode(base64_png)), formats=["PNG"])
    mask.paste(crop.convert("L"), tuple(corners[0].astype(int).tolist()))
    return np.asarray(mask) > 0
