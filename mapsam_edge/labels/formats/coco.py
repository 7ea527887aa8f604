"""The COCO format: one file for all images, with polygons or run-length encoded (RLE) masks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import numpy as np
import shapely

from mapsam_edge.labels.base import Label
from mapsam_edge.labels.formats.tool_json import Annotation, ToolLabel, parse_points
from mapsam_runtime.arrays import Mask
from mapsam_runtime.sheets.source import Sheet


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def parse_labels(path: Path, document: Any) -> dict[str, Label]:
    """Return the labels in `document`, keyed by each image's `file_name`."""
    class_names = {entry["id"]: str(entry["name"]).strip() for entry in document["categories"]}
    labels = {image["id"]: _CocoLabel(path, image, class_names) for image in document["images"]}
    for annotation in document["annotations"]:
        labels[annotation["image_id"]].annotations.append(annotation)
    return {image["file_name"]: labels[image["id"]] for image in document["images"]}


class _CocoLabel(ToolLabel):
    def __init__(self, path: Path, image: Any, class_names: dict[Any, str]) -> None:
        self.path, self._image, self._class_names = path, image, class_names
        self.annotations: list[Any] = []

    @override
    def parse_annotations(self, sheet: Sheet) -> Iterator[Annotation]:
        self.validate_image_size(self._image.get("width"), self._image.get("height"), sheet)
        for annotation in self.annotations:
            class_name = self._class_names[annotation["category_id"]]
            if isinstance(segmentation := annotation.get("segmentation"), dict):
                height, width = map(int, segmentation["size"])
                self.validate_image_size(width, height, sheet)
                yield class_name, _decode_rle(segmentation["counts"], height, width)
            elif segmentation:
                for ring in segmentation:
                    yield class_name, shapely.Polygon(parse_points(ring))
            else:  # Annotation tools export a rectangle as a `bbox` without a `segmentation`.
                left, top, width, height = annotation["bbox"]
                yield class_name, shapely.box(left, top, left + width, top + height)


def _decode_rle(counts: str | list[int], height: int, width: int) -> Mask:
    """Decode `counts`, whose runs are in column-major order and start with background."""
    run_lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
    if sum(run_lengths) != height * width or min(run_lengths) < 0:
        raise ValueError(f"the RLE `counts` must be nonnegative and sum to {width} x {height}")
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(width, height).T


def _decompress_counts(compressed_counts: str) -> list[int]:
    """Each character encodes five bits of a signed integer, and a continuation bit."""
    run_lengths: list[int] = []
    value = shift = 0
    for character in compressed_counts:
        bits = ord(character) - ord("0")
        value, shift = value | (bits & 0b11111) << shift, shift + 5
        if bits & 0b100000:
            continue
        if bits & 0b10000:
            value -= 1 << shift
        # From the fourth run on, `value` is a delta from the previous run of the same pixel value.
        run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
        value = shift = 0
    return run_lengths
