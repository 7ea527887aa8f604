"""One sheet's footprint and geometries, in the CRS of the merged layer."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import rasterio.features
import shapely

from mapsam_edge.merging.corrections import CorrectedMask, Correction
from mapsam_edge.merging.table import DIMENSIONS, GeometryTable
from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.gdal import configure_gdal, make_gdal_path
from mapsam_runtime.georef.geodesy import reproject_geometries
from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.job.staleness import is_from_other_mask
from mapsam_runtime.job.vector_output import open_saved_mask, vectorise_saved_mask
from mapsam_runtime.model import DEFAULT_LINE_WIDTH, GeometryType
from mapsam_runtime.options import VECTOR_FORMATS, Postprocessing, resolve_geometry_type
from mapsam_runtime.results.edits import is_edited, is_nonempty_file
from mapsam_runtime.results.identity import is_missing
from mapsam_runtime.results.outputs import MASK, VECTORS
from mapsam_runtime.results.record import infer_geometry_type
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import ReadOptions, is_url
from mapsam_runtime.sheets.vector_layer import read_vector_layer
from mapsam_runtime.vectors.types import VectorisationRequest

_MAX_VALID_MASK_SIZE = 4000  # Pixels on the longer side, when polygonising the valid mask
_SEGMENTS_PER_EDGE = 16  # A footprint is densified, as reprojection curves straight edges.
_LAYER_HINT = "a GIS, and delete the others"  # Completes "select one with ..."


class UnmergeableSheetError(SheetError):
    """The results are valid, but have no footprint in a CRS."""


class VectorSource(NamedTuple):
    path: Path | None  # None if the mask must be vectorised
    is_user_edited: bool = False
    warning: str | None = None


@dataclass(frozen=True)
class GeoreferencedSheet:
    result: CompletedResult
    geometry_type: GeometryType
    georeferencing: Georeferencing
    crs: str  # As WKT
    valid_region: shapely.Geometry  # In pixels
    vector_source: VectorSource
    corrections: Sequence[Correction]  # Applied to the mask before vectorisation

    @property
    def is_corrected(self) -> bool:
        return self.vector_source.is_user_edited or bool(self.corrections)

    def compute_footprint(self, crs: str) -> shapely.Geometry:
        region, scan = self.valid_region, self.result.record.input
        if self.georeferencing.is_nonlinear or crs != self.crs:
            region = shapely.segmentize(region, max(scan.height, scan.width) / _SEGMENTS_PER_EDGE)
        footprint = _to_crs(shapely.transform(region, self.georeferencing.to_map), self.crs, crs)
        if not np.isfinite(shapely.get_coordinates(footprint)).all():
            detail = "the footprint has non-finite coordinates in the layer's CRS; change --crs."
            raise SheetError(detail, path=self.result.display_name)
        return shapely.make_valid(footprint, method="structure")

    def read_table(self, crs: str, sheet_id: int, pixel_size: float) -> GeometryTable:
        """Return the sheet's geometries in `crs`. `pixel_size` is in the units of `crs`."""
        result, geometry_type = self.result, self.geometry_type
        with TemporaryDirectory() as temporary_directory:
            path = self.vector_source.path or Path(temporary_directory, "layer.gpkg")
            if not self.vector_source.path:
                vectorise_result(result, geometry_type, self.georeferencing, self.corrections, path)
            layer = read_vector_layer(path, None, _LAYER_HINT)
        geometries, row_count = layer.geometries, len(layer.geometries)
        if self.vector_source.is_user_edited:
            geometries = shapely.make_valid(geometries, method="structure", keep_collapsed=False)
        geometries = _to_crs(geometries, layer.crs.to_wkt() if layer.crs else self.crs, crs)
        confidence, widths = (
            np.asarray(layer.fields.get(field_name, np.full(row_count, np.nan)), float)
            for field_name in ("confidence", "width")
        )
        tolerances, stats = np.full(row_count, pixel_size), result.record.geometry_stats
        if geometry_type == GeometryType.LINES:
            tolerances *= max(2, stats.width if stats else DEFAULT_LINE_WIDTH)
        sheet_ids = np.full(row_count, sheet_id)
        table = GeometryTable(geometries, sheet_ids, confidence, widths, tolerances)
        return table.explode_parts(DIMENSIONS[geometry_type])


def select_geometry_type(
    results: Sequence[CompletedResult], vectors: str | Mapping[str, str]
) -> GeometryType:
    """Resolve the `vectors` argument of `merge` for `results`, which have the same feature."""
    feature, records = results[0].files.name.feature, [result.record for result in results]
    requested_type = vectors if isinstance(vectors, str) else vectors.get(feature, "auto")
    return resolve_geometry_type(requested_type, feature, infer_geometry_type(records))


def vectorise_result(
    result: CompletedResult,
    geometry_type: GeometryType,
    georeferencing: Georeferencing,
    corrections: Sequence[Correction],
    output_path: Path,
) -> None:
    record, feature = result.record, result.files.name.feature
    mask, _ = open_saved_mask(result.files, record)
    previous_output = record.vectors.get(VECTORS[geometry_type, "gpkg"].suffix)
    options = previous_output.postprocessing if previous_output else Postprocessing()
    sheet_name, stats = PurePath(record.input.path).name, record.geometry_stats
    request = VectorisationRequest(sheet_name, feature, geometry_type, stats, options)
    sheet = copy.copy(mask.sheet)
    sheet.georeferencing = georeferencing
    mask = CorrectedMask(mask, corrections) if corrections else mask
    vectorise_saved_mask(mask, sheet, output_path, request)


@contextmanager
def _open_mask(result: CompletedResult) -> Iterator[tuple[rasterio.DatasetReader, Georeferencing]]:
    path = result.files.get_path(MASK)
    with configure_gdal(), make_gdal_path(path) as gdal_path, rasterio.open(gdal_path) as mask:
        yield mask, Georeferencing.from_dataset(mask).apply_overrides(mask.shape, None, None)


def read_mask_georeferencing(result: CompletedResult) -> Georeferencing:
    with _open_mask(result) as (_, georeferencing):
        return georeferencing


def load_sheet(
    result: CompletedResult, geometry_type: GeometryType, corrections: Sequence[Correction]
) -> GeoreferencedSheet:
    source, record = select_vector_source(result, geometry_type, bool(corrections)), result.record
    with _open_mask(result) as (mask, georeferencing):
        region = shapely.box(0, 0, record.input.width, record.input.height)
        if record.pixel_counts.valid < region.area:
            region = _read_valid_region(mask)
    # The user may have georeferenced the scan, or a copy of it, after inference.
    outputs = record.vectors.values()
    copy_path = next(filter(None, (output.georeferencing_source for output in outputs)), None)
    uri, page = (copy_path, 1) if copy_path else (record.input.path, record.input.page)
    use_scan = copy_path or not (georeferencing.is_georeferenced or result.is_from_previous_scan)
    if use_scan and not is_url(uri) and not is_missing(uri):
        read_options = ReadOptions.from_settings(record.settings)
        georeferencing = open_sheet(uri, page, read_options).georeferencing
    crs = georeferencing.crs
    if source.path and georeferencing.is_georeferenced and not crs:
        crs = read_vector_layer(source.path, None, _LAYER_HINT).crs
    if not georeferencing.is_georeferenced or not crs:
        requirement = "coordinate system" if georeferencing.is_georeferenced else "georeferencing"
        detail = f"the sheet has no {requirement}; georeference the scan and rerun `infer`."
        raise UnmergeableSheetError(detail, path=result.display_name)
    if region.is_empty:
        raise UnmergeableSheetError("the sheet has no valid pixels.", path=result.display_name)
    return GeoreferencedSheet(
        result, geometry_type, georeferencing, crs.to_wkt(), region, source, corrections
    )


def select_vector_source(
    result: CompletedResult, geometry_type: GeometryType, has_annotation_regions: bool
) -> VectorSource:
    """Prefer a user-edited vector file, then an up-to-date file that omits no corrections."""
    files, record = result.files, result.record
    edited_paths, current_paths = [], []
    for suffix in (VECTORS[geometry_type, format_name].suffix for format_name in VECTOR_FORMATS):
        if suffix in record.vectors and is_nonempty_file(path := files.get_path(suffix)):
            if is_edited(path, [record.file_hashes[suffix]]):
                edited_paths.append(path)
            if not is_from_other_mask(record, suffix, files.get_mask_sha256()):
                current_paths.append(path)
    if len(edited_paths) > 1:
        detail = f"both this file and {edited_paths[1].name} were edited; remove one file."
        raise SheetError(detail, path=edited_paths[0])
    if not edited_paths:
        return VectorSource(None if has_annotation_regions else next(iter(current_paths), None))
    if edited_paths[0] in current_paths and not has_annotation_regions:
        return VectorSource(edited_paths[0], True)
    ignored_edits = "studio annotations" if has_annotation_regions else "mask edits"
    warning = f"the user-edited {geometry_type} take precedence over the {ignored_edits}."
    return VectorSource(edited_paths[0], True, f"{result.display_name}: {warning}")


def _read_valid_region(mask: rasterio.DatasetReader) -> shapely.Geometry:
    downsample_factor = math.ceil(max(mask.shape) / _MAX_VALID_MASK_SIZE)
    height, width = (math.ceil(length / downsample_factor) for length in mask.shape)
    valid_mask = mask.read_masks(1, out_shape=(height, width))
    valid_mask = rasterio.features.sieve(valid_mask, max(2, valid_mask.size // 10_000))
    to_pixels = rasterio.Affine.scale(mask.width / width, mask.height / height)
    parts = rasterio.features.shapes(valid_mask, valid_mask > 0, transform=to_pixels)
    region = shapely.MultiPolygon([shapely.geometry.shape(part) for part, _ in parts])
    return region.simplify(downsample_factor)


def _to_crs(geometries: Array, source_crs: str, target_crs: str) -> Array:
    is_same_crs = source_crs == target_crs
    return geometries if is_same_crs else reproject_geometries(geometries, source_crs, target_crs)
