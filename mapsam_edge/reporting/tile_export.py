"""Exports the most uncertain windows as tiles and masks, for correction and training."""

import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from affine import Affine
from PIL import Image

from mapsam_edge.inputs.patches import resample_for_model
from mapsam_runtime.arrays import THRESHOLD_UINT8, Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import atomic_write, hash_json
from mapsam_runtime.job.vector_output import open_saved_mask
from mapsam_runtime.model import sanitise_feature_name
from mapsam_runtime.results.identity import has_content
from mapsam_runtime.results.mask_statistics import CROP_SIZE
from mapsam_runtime.results.record import Record
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.sheets.row_buffer import crop_windows
from mapsam_runtime.sheets.source import ReadOptions, Sheet, Window

_CLASS_TABLE_FILENAME = "classes.txt"
_CLASS_TABLE_TEMPLATE = "#FFFFFF {}\n"


def export_tiles(
    ranked_results: list[CompletedResult], max_sheet_count: int, tile_directory: Path
) -> tuple[int, list[str]]:
    """Return the new tile count and error messages. Existing tiles may be edited, and are kept."""
    has_multiple_features = len({result.record.bundle.feature for result in ranked_results}) > 1
    current_results = [result for result in ranked_results if not result.is_from_previous_scan]
    tile_count, error_messages = 0, []
    for result in current_results[:max_sheet_count]:
        feature = result.record.bundle.feature
        has_conflict = has_multiple_features or _has_other_feature(tile_directory, feature)
        try:
            tile_count += _export_sheet(result, tile_directory / (feature if has_conflict else ""))
        except SheetError as error:
            error_messages.append(str(error))
    return tile_count, error_messages


def _has_other_feature(tile_directory: Path, feature: str) -> bool:
    """Return whether `tile_directory` or a subdirectory holds tiles of another feature."""
    if (class_table_path := tile_directory / _CLASS_TABLE_FILENAME).is_file():
        expected_text = _CLASS_TABLE_TEMPLATE.format(feature)
        return class_table_path.read_text("utf-8-sig", "replace") != expected_text
    return any(tile_directory.glob("*/masks"))


def _export_sheet(result: CompletedResult, tile_directory: Path) -> int:
    record, scan = result.record, result.record.input
    source = create_source(scan.path)
    if not has_content(source, scan):
        raise SheetError("the scan changed after inference; run `infer` again.", path=scan.path)
    sheet = source.open_page(scan.page, ReadOptions.from_settings(record.settings))
    scan_hash = hash_json([scan.sha256, scan.page])[:6]
    stem = f"{sanitise_feature_name(Path(source.name).stem)}-{scan_hash}"
    windows, mask_directory = sorted(_compute_windows(record)), tile_directory / "masks"
    filenames = {window: f"{stem}_y{window.top}_x{window.left}.png" for window in windows}
    windows = [window for window in windows if not (mask_directory / filenames[window]).exists()]
    if windows and not (class_table_path := tile_directory / _CLASS_TABLE_FILENAME).exists():
        with atomic_write(class_table_path) as temporary_path:
            temporary_path.write_text(_CLASS_TABLE_TEMPLATE.format(record.bundle.feature), "utf-8")

    saved_mask, _ = open_saved_mask(result.files, record)
    if not sheet.georeferencing.is_georeferenced:  # IIIF georeferencing is a separate document.
        sheet.georeferencing = saved_mask.sheet.georeferencing
    images = sheet.read_windows(windows)
    masks = crop_windows(saved_mask.read_strips(sheet), windows)
    for window, image, probabilities_uint8 in zip(windows, images, masks, strict=True):
        pixels = resample_for_model(image.pixels, sheet, record.scale)
        foreground = resample_for_model(probabilities_uint8, sheet, record.scale) > THRESHOLD_UINT8
        for subdirectory, tile in (("images", pixels), ("masks", foreground * np.uint8(255))):
            _write_tile(tile_directory / subdirectory / filenames[window], tile, sheet, window)
    return len(windows)


def _compute_windows(record: Record) -> set[Window]:
    """Return windows centred on the uncertain windows, of CROP_SIZE pixels at the model's scale."""
    scan = record.input
    height = min(scan.height, math.ceil(CROP_SIZE / record.scale.y))
    width = min(scan.width, math.ceil(CROP_SIZE / record.scale.x))
    windows = set()
    for origin in record.review.uncertain_windows:
        top = np.clip(origin.y + (CROP_SIZE - height) // 2, 0, scan.height - height)
        left = np.clip(origin.x + (CROP_SIZE - width) // 2, 0, scan.width - width)
        windows.add(Window(int(top), int(left), height, width))
    return windows


def _write_tile(path: Path, tile: Array, sheet: Sheet, window: Window) -> None:
    """Write the georeferencing to a sidecar, because an image editor would drop embedded tags."""
    if sheet.georeferencing.is_georeferenced:
        sidecar = ElementTree.Element("PAMDataset")
        if crs := sheet.georeferencing.crs:
            ElementTree.SubElement(sidecar, "SRS").text = crs.to_wkt()
        coefficients = _compute_transform(tile, sheet, window).to_gdal()
        ElementTree.SubElement(sidecar, "GeoTransform").text = ", ".join(map(str, coefficients))
        with atomic_write(path.with_name(f"{path.name}.aux.xml")) as temporary_path:
            ElementTree.ElementTree(sidecar).write(temporary_path, "utf-8")
    with atomic_write(path) as temporary_path:
        Image.fromarray(tile).save(temporary_path)


def _compute_transform(tile: Array, sheet: Sheet, window: Window) -> Affine:
    """Return the transform from pixels of the oriented, resampled `tile` to map coordinates."""
    xs, ys = (window.left, window.left + window.width), (window.top, window.top + window.height)
    corners = sheet.orientation.to_oriented(np.array([[(x, y) for x in xs] for y in ys], float))
    origin, top_right, bottom_left = sheet.georeferencing.to_map(corners.reshape(4, 2)[:3])
    x_step, y_step = (top_right - origin) / tile.shape[1], (bottom_left - origin) / tile.shape[0]
    return Affine(x_step[0], y_step[0], origin[0], x_step[1], y_step[1], origin[1])
