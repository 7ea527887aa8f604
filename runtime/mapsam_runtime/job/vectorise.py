"""`vectorise`: converts a saved mask to vectors, without running the network."""

import os
from functools import reduce
from pathlib import Path, PurePath
from typing import Unpack

from msgspec.structs import replace

from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath, atomic_write, translate_write_errors
from mapsam_runtime.job import vector_output
from mapsam_runtime.job.record_updates import add_staged_output
from mapsam_runtime.job.staleness import has_other_postprocessing, is_from_other_mask
from mapsam_runtime.model import sanitise_feature_name
from mapsam_runtime.options import PostprocessingKeywords, SheetOptions
from mapsam_runtime.results.edits import is_nonempty_file
from mapsam_runtime.results.identity import has_content, is_missing
from mapsam_runtime.results.naming import ResultName
from mapsam_runtime.results.outputs import MASK, PROBABILITIES, RECORD_SUFFIX, VECTORS, Output
from mapsam_runtime.results.overview import update_checksum
from mapsam_runtime.results.record import InputRecord, Record, VectorOutput
from mapsam_runtime.results.result_files import ResultFiles, lock_results
from mapsam_runtime.results.saved_mask import SavedMask
from mapsam_runtime.sheets.factory import create_source, open_sheet
from mapsam_runtime.sheets.source import ReadOptions, Sheet, is_url
from mapsam_runtime.vectors.types import VectorisationRequest


def vectorise(
    mask: StrPath,
    vectors: str,
    output: StrPath | None = None,
    *,
    sheet: StrPath | None = None,
    crs: str | None = None,
    transformation: str | None = None,
    vector_format: str = "gpkg",
    overwrite: bool = False,
    **postprocessing: Unpack[PostprocessingKeywords],
) -> Path:
    """Vectorise a saved mask, including any user edits, and return the path of the vector file.

    Args:
        mask: A mask from `infer`, or any other mask image.
        vectors: "lines", "polygons", or "auto" for the geometry type of the model's labels.
        output: The file to write. By default, a sibling of `mask` that is added to its record.
        sheet: The scan to read the georeferencing from. The default is the mask itself or, if
            `mask` is not georeferenced, the scan in the mask's record.
        crs: The coordinate system, if the georeferencing specifies none.
        transformation: The transformation to fit to control points, as in `infer`.
        vector_format: "gpkg" or "geojson". The suffix of `output` overrides it.
        overwrite: Replace the file even if it is up to date or has been edited.
        **postprocessing: `min_size`, `min_confidence`, `max_gap`, `max_neck`, `simplify` and
            `keep_frame`, as in `infer`.
    """
    mask_path = Path(os.path.abspath(mask))
    prefix = mask_path.stem.removesuffix(f".{MASK.name}")
    result_name = ResultName.from_record_file_name("", f"{prefix}.{RECORD_SUFFIX}")
    files = ResultFiles(mask_path.parent, result_name) if result_name else None
    options = SheetOptions(
        vectors=vectors,
        vector_format=Path(output).suffix[1:] if output else vector_format,
        crs=crs,
        transformation=transformation,
        overwrite=overwrite,
        **postprocessing,
    ).resolve_vectors(prefix, files.record.geometry_stats if files and files.record else None)
    default_path = mask_path.with_name(f"{prefix}.{_get_output(options).suffix}")
    output_path = Path(os.path.abspath(output or default_path))
    if files is None or files.record is None or mask_path.name != files.get_path(MASK).name:
        _vectorise_external_mask(mask_path, prefix, output_path, sheet, options)
    elif output_path == default_path:
        lock = lock_results(mask_path.parent, files.name.location.stem, lambda: None)
        with translate_write_errors(output_path), lock:
            _add_to_results(ResultFiles(mask_path.parent, files.name), sheet, options)
    else:
        _raise_if_exists(output_path, overwrite)
        with atomic_write(output_path) as temp_path:
            _vectorise_result(files, files.record, temp_path, sheet, options)
    return output_path


def _add_to_results(files: ResultFiles, uri: StrPath | None, options: SheetOptions) -> None:
    files.recover_transaction(options.overwrite)
    record, output, mask_path = files.record, _get_output(options), files.get_path(MASK)
    assert record is not None
    if not is_nonempty_file(mask_path):
        raise InputError("this mask is missing or empty; run `infer` again.", path=mask_path)
    is_mask_changed = is_from_other_mask(record, output.suffix, files.get_mask_sha256())
    if not is_mask_changed and not has_other_postprocessing(record, output.suffix, options):
        _raise_if_exists(files.get_path(output), options.overwrite)
    with files.begin_transaction():
        metadata = _vectorise_result(files, record, files.get_staged_path(output), uri, options)
        files.commit(add_staged_output(record, files, output, metadata), options.overwrite)


def _vectorise_result(
    files: ResultFiles, record: Record, path: Path, uri: StrPath | None, options: SheetOptions
) -> VectorOutput:
    """Write the vectors to `path`. `uri` is the value of --sheet."""
    saved_mask, mask_sha256 = vector_output.open_saved_mask(files, record)
    uri = uri or vector_output.get_georeferencing_source(record, _get_output(options))
    settings, feature = record.settings, record.bundle.feature
    transformation = options.transformation or settings.transformation
    read_options = ReadOptions(settings.white_level, options.crs or settings.crs, transformation)
    is_georeferenced = saved_mask.sheet.georeferencing.is_georeferenced
    needs_scan = uri or options.transformation or not is_georeferenced
    scan = _open_georeferencing_scan(record.input, uri, read_options) if needs_scan else None
    sheet = scan or open_sheet(files.get_path(MASK), read_options=read_options)
    sheet_name, geometry_type = PurePath(record.input.path).name, options.geometry_types[0]
    request = VectorisationRequest(
        sheet_name, feature, geometry_type, record.geometry_stats, options.postprocessing
    )
    metadata = vector_output.vectorise_saved_mask(saved_mask, sheet, path, request)
    other_uri = scan.source.uri if scan and scan.source.uri != record.input.path else None
    return replace(metadata, mask_sha256=mask_sha256, georeferencing_source=other_uri)


def _vectorise_external_mask(
    mask_path: Path, prefix: str, output_path: Path, uri: StrPath | None, options: SheetOptions
) -> None:
    _raise_if_exists(output_path, options.overwrite)
    sibling_path = mask_path.with_name(f"{prefix}.{PROBABILITIES.suffix}")
    probabilities_path = sibling_path if os.path.exists(sibling_path) else None
    saved_mask = SavedMask(mask_path, probabilities_path, is_unmodified=False)
    sheet = open_sheet(uri or mask_path, read_options=ReadOptions.from_settings(options))
    feature, geometry_type = sanitise_feature_name(prefix), options.geometry_types[0]
    request = VectorisationRequest(
        sheet.source.name, feature, geometry_type, None, options.postprocessing
    )
    with atomic_write(output_path) as temp_path:
        vector_output.vectorise_saved_mask(saved_mask, sheet, temp_path, request)


def _open_georeferencing_scan(
    scan: InputRecord, uri: StrPath | None, read_options: ReadOptions
) -> Sheet | None:
    """Open `uri`, or else the recorded `scan`. Return None if `scan` is unavailable."""
    if uri and PurePath(uri).name != PurePath(scan.path).name:
        return open_sheet(uri, read_options=read_options)  # A georeferenced copy; not verified
    if not uri and (is_missing(scan.path) or is_url(scan.path)):
        return None
    source = create_source(uri or scan.path)
    if scan.page <= source.page_count:
        sheet = source.open_page(scan.page, read_options)
        # A 0.1.0 record has no pixel checksum, so a copy passed as `uri` cannot be verified.
        is_trusted = uri and scan.pixels_crc32 is None and source.uri != scan.path
        if is_trusted or has_content(source, scan) or _compute_checksum(sheet) == scan.pixels_crc32:
            return sheet
    if scan.is_immutable and not uri:  # The scanner has reused the path for another sheet.
        return None
    raise InputError(
        "this scan has changed since the mask was made; run `infer` on it again, or pass a copy "
        "of the previous scan as --sheet.",
        path=source.uri,
    )


def _compute_checksum(sheet: Sheet) -> int:
    return reduce(update_checksum, (strip.pixels for strip in sheet.read_strips()), 0)


def _get_output(options: SheetOptions) -> Output:
    return VECTORS[options.geometry_types[0], options.vector_format]


def _raise_if_exists(path: Path, overwrite: bool) -> None:
    if is_nonempty_file(path) and not overwrite:
        raise InputError("this file exists; choose another -o, or pass --overwrite.", path=path)
