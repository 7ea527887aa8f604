"""Vectorises a saved mask, for both `infer` and `vectorise`."""

import dataclasses
from pathlib import Path

from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import hash_file
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.results.naming import to_valid_utf8
from mapsam_runtime.results.outputs import CONFIDENCE, MASK, PROBABILITIES, Output
from mapsam_runtime.results.record import Record, VectorOutput
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.results.saved_mask import SavedMask
from mapsam_runtime.sheets.source import Sheet
from mapsam_runtime.vectors.types import VectorisationRequest


def open_saved_mask(files: ResultFiles, record: Record) -> tuple[SavedMask, str]:
    """Return the staged or committed mask of `record`, and its current SHA-256."""

    def get_latest_path(output: Output) -> Path:
        staged_path = files.get_staged_path(output)
        return staged_path if staged_path.exists() else files.get_path(output)

    def is_unmodified(output: Output) -> bool:
        path = get_latest_path(output)
        return path.exists() and hash_file(path) == record.file_hashes.get(output.suffix)

    probability_paths = map(get_latest_path, filter(is_unmodified, (CONFIDENCE, PROBABILITIES)))
    sha256 = hash_file(mask_path := get_latest_path(MASK))
    is_mask_unmodified = sha256 == record.file_hashes.get(MASK.suffix)
    return SavedMask(mask_path, next(probability_paths, None), is_mask_unmodified), sha256


def get_georeferencing_source(record: Record, output: Output) -> str | None:
    """Return the scan that the user passed as --sheet when `output` was last written."""
    vector_output = record.vectors.get(output.suffix)
    return vector_output.georeferencing_source if vector_output else None


def vectorise_saved_mask(
    saved_mask: SavedMask, sheet: Sheet, output_path: Path, request: VectorisationRequest
) -> VectorOutput:
    """Write `output_path` with the georeferencing of `sheet`. The caller sets `mask_sha256`."""
    # These modules are slow to import, and most runs request no vectors.
    from mapsam_runtime.vectors.layer import LayerDefinition, write_layer
    from mapsam_runtime.vectors.strips import StripReader

    mask_height, mask_width = saved_mask.sheet.shape
    if sheet.shape != (mask_height, mask_width):
        raise SheetError(
            f"the scan is {sheet.width} x {sheet.height} px and the mask is {mask_width} x "
            f"{mask_height}; georeference the scan by a world file or control points, unwarped.",
            path=sheet,
        )
    request = dataclasses.replace(request, sheet_name=to_valid_utf8(request.sheet_name))
    layer = LayerDefinition(request, sheet.georeferencing, saved_mask.has_probabilities)
    with configure_gdal():
        sheet.georeferencing.validate_transform(str(sheet), sheet.shape)
        if output_path.suffix == ".geojson":
            sheet.georeferencing.validate_for_geojson(str(sheet))
        strips = saved_mask.read_strips()
        reader = StripReader(sheet.shape, strips, has_user_edits=saved_mask.has_user_edits)
        geometry_sizes = write_layer(output_path, layer, reader)
    totals = len(geometry_sizes), round(float(geometry_sizes.sum()), 1)
    return VectorOutput("", *totals, layer.size_field, None, request.postprocessing)
