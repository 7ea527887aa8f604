"""Label Studio exports: JSON, and brush labels as PNG files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import numpy as np
import shapely
from shapely import affinity

from mapsam_edge.labels.base import ImageLabelPair, Label, LabelMasks
from mapsam_edge.labels.formats.tool_json import Annotation, ToolLabel, parse_points
from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.arrays import THRESHOLD_UINT8, Mask
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.sheets.mask_classes import MaskSet
from mapsam_runtime.sheets.mask_image import MaskImage
from mapsam_runtime.sheets.source import Sheet, Source

# Matches task-1-annotation-7-by-ann@example.org-tag-road-0.png, where "tag" is the brush's name.
BRUSH_FILENAME = re.compile(
    r"task-\d+-annotation-(?P<annotation>\d+)-by-[^-]*-[^-]+-(?P<class_name>.+)-\d+\.png"
)
_NON_SPATIAL_TYPES = "", "choices", "textarea", "rating", "relation", "number", "taxonomy"


def is_label_studio(document: Any) -> bool:
    task = document[0] if isinstance(document, list) and document else None
    return isinstance(task, dict) and {"data", "annotations"} <= task.keys()


def parse_labels(path: Path, tasks: Any) -> dict[str, Label]:
    """Return the labels by image URI. Tasks without a completed annotation are omitted."""
    labels: dict[str, Label] = {}
    for task in tasks:
        annotations = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
        ground_truth = [annotation for annotation in annotations if annotation.get("ground_truth")]
        if annotations:
            uris = [value for value in task["data"].values() if isinstance(value, str)]
            image_uri = task["data"].get("image") or uris[0]
            labels[image_uri] = _TaskLabel(path, ground_truth or annotations)
    return labels


class _TaskLabel(ToolLabel):
    def __init__(self, path: Path, annotations: list[Any]) -> None:
        self.path, self._annotations = path, annotations

    @override
    def parse_annotations(self, sheet: Sheet) -> Iterator[Annotation]:
        if len(self._annotations) > 1:
            raise SheetError(
                f"{self.path}: {sheet.source.name} has {len(self._annotations)} annotations; keep "
                "one, or set one as the ground truth."
            )
        height, width = sheet.orientation.get_oriented_shape(sheet.shape)
        results = self._annotations[0]["result"]
        # The classes are in the geometry's result, or in a "labels" result with the same id.
        label_results = (result for result in results if result["type"] == "labels")
        names_by_id = {result.get("id"): result["value"]["labels"] for result in label_results}
        for result in results:
            result_type, value = result["type"].removesuffix("labels"), result.get("value", {})
            if result_type in _NON_SPATIAL_TYPES:
                continue
            declared_size = result.get("original_width"), result.get("original_height")
            self.validate_image_size(*declared_size, sheet)
            class_names = value.get(result["type"]) or names_by_id.get(result.get("id"))
            for class_name in class_names or [result["from_name"]]:
                yield str(class_name).strip(), _parse_result(result_type, value, width, height)


def _parse_result(result_type: str, value: Any, width: int, height: int) -> Any:
    """Return a geometry or a mask. Coordinates in `value` are percentages of the image size."""
    scale = np.array([width, height]) / 100
    if result_type == "brush":
        return _decode_rle(value["rle"], height, width)
    if result_type == "polygon":
        return shapely.Polygon(parse_points(value["points"]) * scale)
    if result_type == "vector":
        points = parse_points([(vertex["x"], vertex["y"]) for vertex in value["vertices"]]) * scale
        return shapely.Polygon(points) if value.get("closed") else shapely.LineString(points)
    if result_type not in ("rectangle", "ellipse", "keypoint"):
        raise ValueError(f"the result type {result_type!r} is not supported")
    origin = parse_points([value["x"], value["y"]])[0] * scale
    geometry = shapely.Point(origin)
    if result_type == "rectangle":
        geometry = shapely.box(*origin, *(origin + scale * (value["width"], value["height"])))
    elif result_type == "ellipse":
        geometry = affinity.scale(geometry.buffer(1), *scale * (value["radiusX"], value["radiusY"]))
    return affinity.rotate(geometry, value.get("rotation", 0), tuple(origin))


def _decode_rle(rle_bytes: list[int], height: int, width: int) -> Mask:
    """Decode a bitstream of run-length encoded RGBA values. The alpha channel is the mask."""
    bits, bit_offset = "".join(f"{byte:08b}" for byte in rle_bytes), 0

    def read_bits(bit_count: int) -> int:
        nonlocal bit_offset
        bit_offset += bit_count
        return int(bits[bit_offset - bit_count : bit_offset], 2)

    value_count, bit_depth = read_bits(32), read_bits(5) + 1
    length_bit_counts = [read_bits(4) + 1 for _ in range(4)]
    if value_count != 4 * height * width:
        raise ValueError(f"a brush mask has {value_count // 4} pixels, not {width} x {height}")
    values, offset = np.zeros(value_count, np.uint8), 0
    while offset < value_count:
        is_constant_run = read_bits(1)
        run_length = read_bits(length_bit_counts[read_bits(2)]) + 1
        run_values = [read_bits(bit_depth) for _ in range(1 if is_constant_run else run_length)]
        values[offset : offset + run_length] = run_values
        offset += run_length
    return values.reshape(height, width, 4)[..., 3] > THRESHOLD_UINT8


def pair_brush_files(images: list[Source], paths: list[Path]) -> ImageLabelPair:
    if len({path.name.split("-")[1] for path in paths}) > 1 or len(images) > 1:
        raise InputError(
            f"{paths[0].parent}: Label Studio's PNG files do not identify their image; export the "
            "project as JSON, and pass that file to --labels."
        )
    return ImageLabelPair(images[0], _BrushLabel(paths))


class _BrushLabel(Label):
    """The PNG files of one task: one per stroke or class."""

    def __init__(self, paths: list[Path]) -> None:
        self.path, self._paths = paths[0], paths

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        matches = [match for path in self._paths if (match := BRUSH_FILENAME.fullmatch(path.name))]
        if (id_count := len({match["annotation"] for match in matches})) > 1:
            raise SheetError(f"the task has {id_count} annotations; keep only one.", path=self.path)
        masks = LabelMasks()
        for image, match in zip(map(MaskImage, self._paths), matches, strict=True):
            class_mask = MaskSet([image], None, "white").classify_image(image)
            masks.add_mask(match["class_name"], np.vstack(list(class_mask.read_mask_strips(sheet))))
        return masks
