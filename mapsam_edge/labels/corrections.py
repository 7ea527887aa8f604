"""User-edited results of `infer` as labels."""

from pathlib import Path
from typing import override

import numpy as np

from mapsam_edge.labels.base import ImageLabelPair, Label, LabelMasks, raise_if_errors
from mapsam_edge.labels.formats.vector import VectorLabel
from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.errors import InputError
from mapsam_runtime.results.edits import is_edited
from mapsam_runtime.results.identity import has_content, is_missing
from mapsam_runtime.results.outputs import MASK
from mapsam_runtime.results.record import Record
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.results.result_index import list_record_names
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.sheets.mask_classes import UNLABELLED, MaskSet
from mapsam_runtime.sheets.mask_image import MaskImage
from mapsam_runtime.sheets.source import Sheet, Source


def is_results_directory(path: Path) -> bool:
    return path.is_dir() and any(list_record_names(path))


def find_corrected_pairs(
    results_directory: Path, scans: list[Source] | None
) -> list[ImageLabelPair]:
    """Pair each edited result with a scan from `scans`, or else from `Record.input.path`.

    Unedited results are excluded, since training on them would reinforce the model's errors.
    """
    pairs, errors = [], []
    for result_name in sorted(list_record_names(results_directory.absolute())):
        result_files = ResultFiles(results_directory.absolute(), result_name)
        record = result_files.record
        if record is None or not (edited_paths := _find_edited_files(result_files, record)):
            continue
        scan_path = record.input.path
        sources = scans or ([] if is_missing(scan_path) else [create_source(scan_path)])
        scan = next((source for source in sources if has_content(source, record.input)), None)
        if len(edited_paths) > 1:
            detail = f"{edited_paths[1].name} was also edited; select one file with --labels."
            errors.append(f"{edited_paths[0]}: {detail}")
        elif scan is None:
            detail = f"no matching scan; pass the scan directory and --labels {results_directory}."
            errors.append(f"{edited_paths[0]}: {detail}")
        else:
            label = _CorrectedLabel(edited_paths[0], result_files)
            pairs.append(ImageLabelPair(scan, label, result_name.page))
    raise_if_errors(errors)
    if not pairs:
        raise InputError("no result was edited; edit a mask first.", path=results_directory)
    return pairs


def _find_edited_files(result_files: ResultFiles, record: Record) -> list[Path]:
    edited_suffixes = [
        suffix
        for suffix in (MASK.suffix, *record.vectors)
        if is_edited(result_files.get_path(suffix), [record.file_hashes.get(suffix, "")])
    ]
    # Vectors that were derived from the corrected mask and then edited contain both corrections.
    current_suffixes = [
        suffix
        for suffix in edited_suffixes
        if suffix in record.vectors
        and record.vectors[suffix].mask_sha256 == result_files.get_mask_sha256()
    ]
    return [result_files.get_path(suffix) for suffix in current_suffixes or edited_suffixes]


class _CorrectedLabel(Label):
    def __init__(self, path: Path, result_files: ResultFiles) -> None:
        self.path, self._mask_path = path, result_files.get_path(MASK)
        self._feature = result_files.name.feature

    @override
    def read_masks(self, sheet: Sheet, options: LabelOptions) -> LabelMasks:
        image = MaskImage(self._mask_path)
        class_mask = MaskSet([image], None, None).classify_image(image)
        class_ids = np.vstack(list(class_mask.read_class_strips(sheet)))
        ignore_mask = class_ids == UNLABELLED
        foreground = (class_ids > 0) & ~ignore_mask
        if self.path != self._mask_path:
            vector_masks = VectorLabel(self.path).read_masks(sheet, options).class_masks
            foreground = next(iter(vector_masks.values()), foreground & False)
        return LabelMasks({self._feature: foreground}, ignore_mask, {self._feature})
