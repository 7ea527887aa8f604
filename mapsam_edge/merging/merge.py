"""`merge`: convert a results directory to one GeoPackage."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product, starmap
from pathlib import Path

import numpy as np
import pyproj
import shapely
from rasterio.errors import RasterioError

from mapsam_edge.common import qgis_styles
from mapsam_edge.common.progress import ProgressCallback, ignore_progress
from mapsam_edge.merging import sheet_vectors
from mapsam_edge.merging.corrections import CorrectionIndex
from mapsam_edge.merging.footprints import compute_clip_regions, find_duplicate_footprints
from mapsam_edge.merging.layer import DANGLES_LAYER, LayerTotals, MergedLayer
from mapsam_edge.merging.sheet_vectors import GeoreferencedSheet, UnmergeableSheetError
from mapsam_runtime.errors import InputError, MapSamError, describe_cause
from mapsam_runtime.files import StrPath, atomic_write, ensure_writable_directory
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.model import GeometryType
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.results.edits import is_nonempty_file
from mapsam_runtime.results.naming import to_valid_utf8
from mapsam_runtime.results.status import CompletedResult, read_results_status
from mapsam_runtime.vectors.layer_file import append_geometries, write_via_local_file

FOOTPRINTS_LAYER = "sheet outlines"  # A stored layer name


@dataclass(frozen=True)
class MergeResult:
    """The field names are public API."""

    path: Path
    layers: list[LayerTotals] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # One message per excluded sheet
    failed: list[str] = field(default_factory=list)  # One message per missing or corrupt result
    notes: list[str] = field(default_factory=list)  # Warnings
    unmerged_sheets: set[str] = field(default_factory=set)  # The names of the excluded sheets


class NoMergeableSheetsError(InputError):
    result: MergeResult


def merge(
    results: StrPath,
    output: StrPath,
    *,
    only: str | Sequence[str] = (),
    vectors: str | Mapping[str, str] = "auto",
    crs: str | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> MergeResult:
    """Write one layer per feature, with its geometries joined across sheet borders.

    Args:
        results: The output directory of `infer`, which is not modified.
        output: The GeoPackage to write.
        only: Glob patterns, such as "*1860*", that select sheets by their path below `results`.
        vectors: "lines" or "polygons", or a mapping from feature names to geometry types. The
            default is the geometry type recorded in the results or the model.
        crs: The CRS of the layers. The default is the most common CRS among the sheets.
        overwrite: Replace `output` if it exists.
        progress: Called with a status message and the completed fraction.
    """
    summary, results_directory = MergeResult(Path(output)), Path(os.path.abspath(results))
    SheetOptions(vectors=vectors if isinstance(vectors, str) else [*vectors.values()], crs=crs)
    _validate_output_path(summary.path, overwrite)
    patterns = [only] if isinstance(only, str) else only
    result_groups = _find_results(results_directory, patterns, summary)
    correction_index = CorrectionIndex(results_directory)
    geometry_types = [sheet_vectors.select_geometry_type(group, vectors) for group in result_groups]
    with configure_gdal():
        sheets_by_feature: dict[str, list[GeoreferencedSheet]] = {}
        for group, geometry_type in zip(result_groups, geometry_types, strict=True):
            for result in group:
                progress(f"Reading the georeferencing of {result.display_name}", 0)
                with _record_sheet_errors(result, summary):
                    corrections = correction_index.find_corrections(result)
                    sheet = sheet_vectors.load_sheet(result, geometry_type, corrections)
                    sheets_by_feature.setdefault(result.files.name.feature, []).append(sheet)
        if not sheets_by_feature:
            reason = (summary.left_out + summary.failed)[0]
            error = NoMergeableSheetsError(f"no sheet can be merged. {reason}", path=results)
            error.result = summary
            raise error
        crs_counts = Counter(sheet.crs for sheets in sheets_by_feature.values() for sheet in sheets)
        crs_wkt = pyproj.CRS(crs).to_wkt() if crs else crs_counts.most_common(1)[0][0]

        symbols = {FOOTPRINTS_LAYER: qgis_styles.OUTLINE_SYMBOL}
        with atomic_write(summary.path) as staged_path, write_via_local_file(staged_path) as path:
            for index, (feature, sheets) in enumerate(sheets_by_feature.items()):

                def report_progress(
                    message: str, progress_fraction: float, index: int = index
                ) -> None:
                    progress(message, (index + progress_fraction) / len(sheets_by_feature))

                _merge_feature(path, feature, sheets, crs_wkt, summary, report_progress)
                symbols[feature] = qgis_styles.build_feature_symbol(sheets[0].geometry_type, index)
            if any(totals.kind == GeometryType.LINES for totals in summary.layers):
                symbols[DANGLES_LAYER] = qgis_styles.DANGLE_SYMBOL
            qgis_styles.write_styles(path, symbols)
    for messages in (summary.left_out, summary.failed):  # Features may repeat a message.
        messages[:] = dict.fromkeys(messages)
    return summary


def _validate_output_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".gpkg":
        raise InputError("-o must be a GeoPackage path with the suffix .gpkg.", path=path)
    if is_nonempty_file(path) and not overwrite:
        raise InputError("the file exists; use another -o, or pass --overwrite.", path=path)
    if is_nonempty_file(path.with_name(f"{path.name}-wal")):
        raise InputError("the file is open in a GIS (-wal exists); close the GIS.", path=path)
    ensure_writable_directory(path.parent)


def _find_results(
    results_directory: Path, patterns: Sequence[str], summary: MergeResult
) -> list[list[CompletedResult]]:
    """Return the completed results that match `patterns`, grouped and sorted by feature."""

    def is_selected(*sheet_names: str) -> bool:
        pairs = product(map(str.casefold, sheet_names), map(str.casefold, patterns))
        return not patterns or any(starmap(fnmatchcase, pairs))

    status = read_results_status(results_directory)
    for incomplete_result in status.failed + status.waiting:
        path_parts = Path(incomplete_result.uri).parts
        if is_selected(*("/".join(path_parts[start:]) for start in range(len(path_parts)))):
            summary.failed.append(incomplete_result.message)
    results_by_feature = defaultdict[str, list[CompletedResult]](list)
    for result in sorted(status.completed, key=lambda result: result.files.name):
        if is_selected(result.display_name, result.files.name.page_stem):
            results_by_feature[result.files.name.feature].append(result)
    if not status.completed:
        detail = "the directory contains no results; pass the output directory of `infer`."
        raise InputError(detail, path=results_directory)
    if not results_by_feature:
        detail = f"no completed sheet matches --only {', '.join(patterns)}; check the pattern."
        raise InputError(detail, path=results_directory)
    layer_names = (*results_by_feature, FOOTPRINTS_LAYER, DANGLES_LAYER, "layer_styles")
    [(layer_name, layer_count)] = Counter(map(str.casefold, layer_names)).most_common(1)
    if layer_count > 1:
        detail = f"the layer name {layer_name!r} is not unique; rename the feature."
        raise InputError(detail, path=results_directory)
    return [results_by_feature[feature] for feature in sorted(results_by_feature)]


def _merge_feature(
    path: Path,
    feature: str,
    candidates: list[GeoreferencedSheet],
    crs: str,
    summary: MergeResult,
    on_progress: ProgressCallback,
) -> None:
    sheets, footprint_list = [], []
    for sheet in candidates:
        with _record_sheet_errors(sheet.result, summary):
            footprint_list.append(sheet.compute_footprint(crs))
            sheets.append(sheet)
    footprints = np.array(footprint_list, object)
    is_corrected = np.array([sheet.is_corrected for sheet in sheets], bool)
    duplicates = find_duplicate_footprints(footprints, np.argsort(~is_corrected, kind="stable"))
    for duplicate, original in duplicates.items():
        summary.unmerged_sheets.add(sheet_name := sheets[duplicate].result.display_name)
        summary.left_out.append(
            f"{sheet_name}: its footprint duplicates {sheets[original].result.display_name}; "
            "merge each edition separately, with --only."
        )
    indices = [index for index in range(len(sheets)) if index not in duplicates]
    sheets, footprints = [sheets[index] for index in indices], footprints[indices]

    sheet_names = np.array([to_valid_utf8(sheet.result.display_name) for sheet in sheets], object)
    geometry_type, added_ids = candidates[0].geometry_type, []
    clip_regions = shapely.STRtree(compute_clip_regions(footprints))
    layer = MergedLayer(feature, geometry_type, crs, sheet_names, clip_regions)
    for sheet_id, (sheet, footprint) in enumerate(zip(sheets, footprints, strict=True)):
        on_progress(f"{feature}: {sheet.result.display_name}", 0.8 * sheet_id / len(sheets))
        with _record_sheet_errors(sheet.result, summary):
            pixel_size = (footprint.area / sheet.valid_region.area) ** 0.5
            table = sheet.read_table(crs, sheet_id, pixel_size)
            layer.add_sheet(sheet_id, footprint, table, sheet.vector_source.is_user_edited)
            added_ids.append(sheet_id)
            summary.notes.extend(filter(None, [sheet.vector_source.warning]))
    if not added_ids:
        raise InputError(f"No sheet with feature {feature} can be merged. {summary.failed[-1]}")
    on_progress(f"{feature}: joining", 0.8)
    summary.layers.append(layer.write_layer(path))
    fields = {
        "sheet": sheet_names[added_ids],
        "feature": np.full(len(added_ids), feature, object),
        "corrected": is_corrected[indices][added_ids],
    }
    geometries = [shapely.multipolygons(shapely.get_parts(item)) for item in footprints[added_ids]]
    append_geometries(path, FOOTPRINTS_LAYER, "MultiPolygon", np.array(geometries), fields, crs)


@contextmanager
def _record_sheet_errors(result: CompletedResult, summary: MergeResult) -> Iterator[None]:
    """Suppress an error and record it in `summary`, so that the other sheets are still merged."""
    try:
        yield
    except UnmergeableSheetError as error:
        summary.left_out.append(str(error))
        summary.unmerged_sheets.add(result.display_name)
    except MapSamError as error:
        summary.failed.append(str(error))
    except (OSError, RasterioError, pyproj.exceptions.ProjError, ValueError) as error:
        reason = describe_cause(error)
        summary.failed.append(f"{result.display_name}: reading the results failed ({reason}).")
