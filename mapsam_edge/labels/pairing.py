"""Pairing of images with labels in any format: one file for all images, or one file per image."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from mapsam_edge.inputs.discovery import is_sheet_name
from mapsam_edge.labels.base import ImageLabelPair, Label, raise_if_errors
from mapsam_edge.labels.corrections import find_corrected_pairs, is_results_directory
from mapsam_edge.labels.formats import coco, label_studio, labelme
from mapsam_edge.labels.formats.raster import MaskCollection, PerFeatureLabel, RasterLabel
from mapsam_edge.labels.formats.tool_json import read_json
from mapsam_edge.labels.formats.vector import VectorLabel
from mapsam_runtime.errors import InputError
from mapsam_runtime.options import VECTOR_FILE_SUFFIXES
from mapsam_runtime.sheets.source import Source

_MASK_SUFFIXES = ("_mask", "-mask", "_label", "-label")


def pair_images(images: list[Source], label_path: Path, root: Path) -> list[ImageLabelPair]:
    """`label_path` is a file or a directory. Class table lookup ascends to `root`."""
    if is_results_directory(label_path):
        return find_corrected_pairs(label_path, images)
    if label_path.is_dir():
        return _pair_from_directory(images, label_path, root.absolute())
    if labels := read_export(label_path):
        return _pair_from_export(images, labels, label_path)
    if label_path.suffix.lower() not in VECTOR_FILE_SUFFIXES:
        label: Label = RasterLabel(label_path, MaskCollection([label_path], [label_path.parent]))
    else:
        label = _create_vector_label(label_path)
    if len(images) > 1 and not label.is_from_gis:
        detail = f"one file cannot label {len(images)} images; pass a directory to --labels."
        raise InputError(detail, path=label_path)
    return [ImageLabelPair(image, label) for image in images]


def read_export(path: Path) -> dict[str, Label] | None:
    """Return the labels of a COCO or Label Studio export by image name; None for other files."""
    document: Any = read_json(path) if path.suffix.lower() == ".json" else None
    try:
        if coco.is_coco(document):
            return coco.parse_labels(path, document)
        if label_studio.is_label_studio(document):
            return label_studio.parse_labels(path, document)
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        detail = f"the export is incomplete ({error!r}); export it again."
        raise InputError(detail, path=path) from error
    return None


def is_sibling_mask(filename: str, image_stems: set[str]) -> bool:
    """Return True for `a_mask.png` if the case-folded `image_stems` contain "a"."""
    stem = Path(filename).stem.casefold()
    suffixes = filter(stem.endswith, _MASK_SUFFIXES)
    return any(stem.removesuffix(suffix) in image_stems for suffix in suffixes)


def _create_vector_label(path: Path) -> Label:
    is_labelme = path.suffix.lower() == ".json" and labelme.is_labelme(read_json(path))
    return labelme.LabelMeLabel(path) if is_labelme else VectorLabel(path)


def _pair_from_directory(images: list[Source], directory: Path, root: Path) -> list[ImageLabelPair]:
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    if brush_paths := [path for path in paths if label_studio.BRUSH_FILENAME.fullmatch(path.name)]:
        return [label_studio.pair_brush_files(images, brush_paths)]
    label_paths = _match_label_files(images, paths)
    if not label_paths:
        json_paths = [path for path in paths if path.suffix.lower() == ".json"]
        if len(json_paths) == 1 and (labels := read_export(json_paths[0])):
            return _pair_from_export(images, labels, json_paths[0])
        if subdirectories := [path for path in paths if path.is_dir()]:
            return _pair_per_feature(images, subdirectories)
    _require_labels(images, label_paths, directory)

    ancestors = [path for path in directory.absolute().parents if path.is_relative_to(root)]
    mask_paths = [path for path in label_paths.values() if is_sheet_name(path.name)]
    collection, pairs = MaskCollection(mask_paths, [directory, *ancestors]), []
    for image, path in label_paths.items():
        is_mask = is_sheet_name(path.name)
        label = RasterLabel(path, collection) if is_mask else _create_vector_label(path)
        pairs.append(ImageLabelPair(image, label))
    return pairs


def _pair_per_feature(images: list[Source], directories: list[Path]) -> list[ImageLabelPair]:
    """Pair with `directories` such as masks/roads/. Each image needs at least one mask."""
    labels_by_image: dict[Source, dict[str, RasterLabel]] = {}
    for directory in directories:
        paths = sorted(path for path in directory.iterdir() if is_sheet_name(path.name))
        mask_paths = _match_label_files(images, paths)
        collection = MaskCollection(list(mask_paths.values()), [])
        for image, path in mask_paths.items():
            labels_by_image.setdefault(image, {})[directory.name] = RasterLabel(path, collection)
    _require_labels(images, labels_by_image, directories[0].parent)
    return [ImageLabelPair(image, PerFeatureLabel(labels_by_image[image])) for image in images]


def _match_label_files(images: list[Source], paths: list[Path]) -> dict[Source, Path]:
    """Match `images` to `paths` by file name. Images without a match are omitted."""
    paths_by_stem: dict[str, list[Path]] = {}
    for path in paths:
        if is_sheet_name(path.name) or path.suffix.lower() in VECTOR_FILE_SUFFIXES:
            paths_by_stem.setdefault(path.stem.casefold(), []).append(path)

    label_paths, errors = {}, []
    for image in images:
        stem = Path(image.name).stem
        for label_stem in (image.name, stem, *(stem + suffix for suffix in _MASK_SUFFIXES)):
            candidates = paths_by_stem.get(label_stem.casefold(), [])
            matches = [path for path in candidates if str(path.absolute()) != image.uri]
            if len(matches) > 1:
                filenames = f"{matches[0].name} and {matches[1].name}"
                errors.append(f"{image.uri}: the image has two labels, {filenames}; remove one.")
            if matches:
                label_paths[image] = matches[0]
                break
    raise_if_errors(errors)
    return label_paths


def _require_labels(images: list[Source], labels: dict[Source, Any], label_directory: Path) -> None:
    detail = f"the image has no label in {label_directory}; add a label file with the same stem."
    raise_if_errors([f"{image.uri}: {detail}" for image in images if image not in labels])


def _pair_from_export(
    images: list[Source], labels: dict[str, Label], path: Path
) -> list[ImageLabelPair]:
    """The export at `path` defines the dataset, so each image in `labels` must be in `images`."""
    images_by_name: dict[str, list[Source]] = {}
    for image in images:
        images_by_name.setdefault(image.name.casefold(), []).append(image)
    pairs, errors = [], []
    for exported_name, label in labels.items():
        image_path = PurePosixPath(unquote(exported_name).replace("\\", "/").casefold())
        # Label Studio prefixes the name of an uploaded file with eight hexadecimal digits.
        original_name = re.sub(r"^[0-9a-f]{8}(-|__)", "", image_path.name)
        matches = images_by_name.get(image_path.name) or images_by_name.get(original_name, [])
        if len(matches) > 1:
            parent_names = {image: Path(image.uri).parent.name.casefold() for image in matches}
            matches = [image for image in matches if parent_names[image] == image_path.parent.name]
        if len(matches) == 1:
            pairs.append(ImageLabelPair(matches[0], label))
        else:
            errors.append(f"{path}: no unique image matches {exported_name}; check the directory.")
    is_single_image = len(images) == len(pairs) == 1  # The user selected one image of the export.
    raise_if_errors([] if is_single_image else errors)
    return pairs
