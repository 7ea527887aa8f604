"""Discovery of the images and labels of one dataset split, in the supported directory layouts."""

import re
from collections.abc import Iterable
from pathlib import Path

from mapsam_edge.inputs.discovery import find_sheets, is_iiif, is_sheet_name, resolve_sources
from mapsam_edge.labels.base import ImageLabelPair
from mapsam_edge.labels.corrections import find_corrected_pairs, is_results_directory
from mapsam_edge.labels.pairing import is_sibling_mask, pair_images, read_export
from mapsam_edge.project.project import find_project
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.sheets.source import Source, is_url

# Directory names, in order of precedence
_IMAGE_NAMES = "images", "image", "imgs", "img", "tiles", "sheets", "jpegimages"
_LABEL_NAMES = "segmentationclass", "annotation", "annotations", "masks", "mask", "labels", "label"
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid"),
    "test": ("test", "testing"),
}
_ALL_SPLIT_NAMES = {name for aliases in _SPLIT_ALIASES.values() for name in aliases}
_DEFAULT_SPLITS = "train", "test"  # The splits that an unsplit dataset provides


def find_pairs(dataset: StrPath, split: str, labels: StrPath | None) -> list[ImageLabelPair] | None:
    """Return None if the dataset lacks `split`. An unsplit dataset has no "val" split."""
    for path in filter(None, (dataset, labels)):
        if not is_url(str(path)) and not Path(path).exists():
            raise InputError("there is no such file or directory; check the path.", path=path)
    root = Path(dataset)
    if project := find_project(Path(labels or dataset)):
        from mapsam_edge.labels.formats.studio import find_completed_pairs

        return find_completed_pairs(project) if split in _DEFAULT_SPLITS else None
    if labels is not None:
        if split == "val":
            return None
        return pair_images(_find_images(dataset, Path(labels)), Path(labels), Path(labels).parent)
    if not root.is_dir():
        raise InputError("a single sheet requires --labels; pass its label file.", path=dataset)
    if is_results_directory(root) and not _find_subdirectory(root, _LABEL_NAMES):
        return None if split == "val" else find_corrected_pairs(root, None)
    return _find_layout_pairs(root, split)


def require_pairs(dataset: StrPath, split: str, labels: StrPath | None) -> list[ImageLabelPair]:
    if pairs := find_pairs(dataset, split, labels):
        return pairs
    raise InputError(
        f"{dataset}: there are no labelled images for the split {split!r}; store them in images/ "
        f"and masks/, or in {split}/ and annotation/{split}/, or pass --labels."
    )


def find_feature_directories(dataset: StrPath) -> list[StrPath]:
    """Expand `dataset` to the per-feature datasets that `report --tiles` writes, if any."""
    paths = sorted(path.parent for path in Path(dataset).glob("*/classes.txt"))
    paths = [path for path in paths if (path / "images").is_dir() and (path / "masks").is_dir()]
    datasets = [path for path in paths if path.name.lower() not in _ALL_SPLIT_NAMES]
    is_dataset = not datasets or _find_subdirectory(Path(dataset), _IMAGE_NAMES)
    return [dataset, *datasets] if is_dataset else [*datasets]


def _find_images(dataset: StrPath, label_path: Path) -> list[Source]:
    if is_iiif(dataset) or not Path(dataset).is_dir():
        return resolve_sources(dataset)
    if label_path.is_dir() and not is_results_directory(label_path):  # Pairing is by file name.
        images = _list_images(Path(dataset))
    else:
        images = [sheet.source for sheet in find_sheets(dataset)]
    return [image for image in images if image.uri != str(label_path.absolute())]


def _find_layout_pairs(root: Path, split: str) -> list[ImageLabelPair] | None:
    aliases, is_default_split = _SPLIT_ALIASES.get(split, (split,)), split in _DEFAULT_SPLITS
    image_root = _find_subdirectory(root, _IMAGE_NAMES)
    label_root = _find_subdirectory(root, _LABEL_NAMES)
    split_root = _find_subdirectory(root, aliases)
    split_image_root = _find_subdirectory(image_root, aliases)
    if export_path := _find_export(root, label_root, split_root, split):
        sheets = find_sheets(split_image_root or image_root or split_root or root)
        return pair_images([sheet.source for sheet in sheets], export_path, root)
    voc_directory = _find_subdirectory(_find_subdirectory(root, ["imagesets"]), ["segmentation"])
    if voc_directory and image_root and label_root:
        list_paths = {path.stem.lower(): path for path in voc_directory.glob("*.txt")}
        if list_paths.keys() & _ALL_SPLIT_NAMES:
            path = next((list_paths[name] for name in aliases if name in list_paths), None)
            return pair_images(_read_voc_list(path, image_root), label_root, root) if path else None
    split_label_root = _find_subdirectory(label_root, aliases)
    for image_directory, label_directory in (
        (split_root, split_label_root),  # The MapSAM authors' layout
        (_find_subdirectory(split_root, names) for names in (_IMAGE_NAMES, _LABEL_NAMES)),
        (split_image_root, split_label_root),
        (image_root if is_default_split else None, label_root),
        (split_root if split_root and _has_sibling_labels(split_root) else None, split_root),
        (root if is_default_split and _has_sibling_labels(root) else None, root),
    ):
        if image_directory and label_directory and (images := _list_images(image_directory)):
            return pair_images(images, label_directory, root)
    return None


def _find_export(
    root: Path, label_root: Path | None, split_root: Path | None, split: str
) -> Path | None:
    """Return the JSON file that labels all of `split`, such as annotations/instances_val.json."""
    aliases = set(_SPLIT_ALIASES.get(split, (split,)))
    for directory in filter(None, (split_root, label_root, root)):
        json_paths = sorted(directory.glob("*.json"))
        if not json_paths or len(json_paths) > 10 or not read_export(json_paths[0]):
            continue
        tokens = {path: set(re.findall("[a-z]+", path.stem.lower())) for path in json_paths}
        matches = [path for path in json_paths if tokens[path] & aliases or directory == split_root]
        if not matches and split in _DEFAULT_SPLITS:
            matches = [path for path in json_paths if not tokens[path] & _ALL_SPLIT_NAMES]
        if len(matches) > 1:
            detail = f"{len(matches)} exports match the split {split!r}; select one with --labels."
            raise InputError(detail, path=directory)
        if matches:
            return matches[0]
    return None


def _read_voc_list(list_path: Path, image_root: Path) -> list[Source]:
    """Return the images in `image_root` whose stems the Pascal VOC split file `list_path` lists."""
    lines = list_path.read_text("utf-8-sig", "replace").splitlines()
    stems = {line.strip().strip('"') for line in lines} - {""}
    images = [image for image in _list_images(image_root) if Path(image.name).stem in stems]
    if missing_stems := stems - {Path(image.name).stem for image in images}:
        raise InputError(f"{list_path}: {image_root} has no image {min(missing_stems)}; add it.")
    return images


def _has_sibling_labels(directory: Path) -> bool:
    """Return whether `directory` contains a.png together with LabelMe's a.json, or a_mask.png."""
    filenames = [path.name for path in directory.iterdir()]
    stems = {Path(name).stem.casefold() for name in filenames if is_sheet_name(name)}
    json_stems = {name[:-5].casefold() for name in filenames if name.lower().endswith(".json")}
    return bool(json_stems & stems) or any(is_sibling_mask(name, stems) for name in filenames)


def _find_subdirectory(parent: Path | None, candidate_names: Iterable[str]) -> Path | None:
    subdirectories = filter(Path.is_dir, parent.iterdir()) if parent else ()
    paths_by_name = {path.name.lower(): path for path in subdirectories}
    return next((paths_by_name[name] for name in candidate_names if name in paths_by_name), None)


def _list_images(directory: Path) -> list[Source]:
    paths = sorted(path for path in directory.iterdir() if is_sheet_name(path.name))
    stems = {path.stem.casefold() for path in paths}
    return [create_source(path) for path in paths if not is_sibling_mask(path.name, stems)]
