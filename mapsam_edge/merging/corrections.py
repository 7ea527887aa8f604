"""Replace predictions with the user's labels inside the studio's completed annotation regions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, override

import numpy as np

from mapsam_edge.labels.base import raise_if_errors
from mapsam_edge.labels.formats.studio import RegionLabel
from mapsam_edge.project.label_store import LabelStore
from mapsam_edge.project.project import Feature, find_project, make_relative_path, resolve_path
from mapsam_edge.project.review import REVIEW_FILENAME, read_review
from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import InputError
from mapsam_runtime.results.identity import has_changed, has_content, is_missing
from mapsam_runtime.results.record import InputRecord
from mapsam_runtime.results.saved_mask import SavedMask
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.sheets.factory import create_source, open_sheet
from mapsam_runtime.sheets.source import ReadOptions, Sheet, is_url
from mapsam_runtime.vectors.strips import ADDED_UINT8, ERASED_UINT8


class Correction(NamedTuple):
    label: RegionLabel
    feature: Feature


class CorrectionIndex:
    """The corrections in the studio project linked to `results_directory`, if any."""

    def __init__(self, results_directory: Path) -> None:
        # The key is the scan's relative path, the page number and the feature name.
        self._corrections = defaultdict[tuple[str, int, str], list[Correction]](list)
        self._scan_root, self._scan_paths = results_directory, set[str]()
        if (relative_path := read_review(results_directory).project) is None:
            return
        project_path = Path(resolve_path(results_directory, relative_path))
        if (project := find_project(project_path)) is None:
            raise InputError(
                f"the linked studio project {project_path} is missing; restore the project, or "
                f"remove {REVIEW_FILENAME} to merge without its corrections.",
                path=results_directory,
            )
        snapshot, self._scan_root = LabelStore(project).read_snapshot(), project.scan_root
        raise_if_errors(snapshot.errors)
        self._scan_paths = {page.relative_path for page in snapshot.pages.values()} - {""}
        for region in snapshot.regions:
            for feature in snapshot.features:
                if feature.name in region.completed_features:
                    key = region.page.relative_path, region.page.page_number, feature.name
                    label = RegionLabel(project, snapshot, region)
                    self._corrections[key].append(Correction(label, feature))

    def find_corrections(self, result: CompletedResult) -> list[Correction]:
        scan = result.record.input
        if not self._corrections or result.is_from_previous_scan:
            return []
        key = self._find_relative_path(scan), scan.page, result.files.name.feature
        corrections = sorted(self._corrections[key], key=lambda item: item.label.region.window)
        labels = [correction.label for correction in corrections]
        for label in labels:
            label.validate_shape((scan.height, scan.width))
        if labels and not (is_url(scan.path) or is_missing(scan.path) or has_changed(scan)):
            read_options = ReadOptions.from_settings(result.record.settings)
            sheet = open_sheet(scan.path, scan.page, read_options)
            crops = sheet.read_windows([label.region.window for label in labels])
            for label, crop in zip(labels, crops, strict=True):
                label.validate_pixels(crop.pixels)
        return corrections

    def _find_relative_path(self, scan: InputRecord) -> str:
        """Return the project-relative path of `scan`, even if moved or copied; "" if absent."""
        for path in (scan.path, *scan.previous_paths):
            if (relative_path := make_relative_path(path, self._scan_root)) in self._scan_paths:
                return relative_path
        path_parts = PureWindowsPath(scan.path).parts  # Splits at both path separators.
        path_suffixes = ("/".join(path_parts[start:]) for start in range(len(path_parts)))
        for relative_path in filter(self._scan_paths.__contains__, path_suffixes):
            uri = resolve_path(self._scan_root, relative_path)
            if is_missing(scan.path) if is_missing(uri) else has_content(create_source(uri), scan):
                return relative_path
        return ""


class CorrectedMask(SavedMask):
    def __init__(self, saved_mask: SavedMask, corrections: Sequence[Correction]) -> None:
        self._saved_mask, self.sheet = saved_mask, saved_mask.sheet
        self.has_probabilities, self.has_user_edits = saved_mask.has_probabilities, True
        self._label_windows = [
            (label.region.window, label.label_valid_mask, label.rasterise_feature(feature))
            for label, feature in corrections
        ]

    @override
    def read_strips(self, target_sheet: Sheet | None = None) -> Iterator[Array]:
        strip_top = 0
        for strip in self._saved_mask.read_strips(target_sheet):
            strip = strip.copy() if self._saved_mask.has_user_edits else strip.clip(1, 254)
            for (top, left, height, width), valid_mask, foreground in self._label_windows:
                start, stop = max(strip_top, top), min(strip_top + len(strip), top + height)
                if start < stop:
                    rows = slice(start - top, stop - top)
                    window = strip[start - strip_top : stop - strip_top, left : left + width]
                    values = np.where(foreground[rows], ADDED_UINT8, ERASED_UINT8)
                    window[valid_mask[rows]] = values[valid_mask[rows]]
            strip_top += len(strip)
            yield strip
