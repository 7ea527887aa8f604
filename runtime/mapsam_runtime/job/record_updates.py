"""Creates and updates the record of a page."""

import os
from functools import cache
from importlib.metadata import version

import rasterio
from msgspec.structs import replace

from mapsam_runtime.files import hash_file
from mapsam_runtime.options import InferenceSettings
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.results.identity import has_changed, is_missing
from mapsam_runtime.results.mask_statistics import MaskStatistics
from mapsam_runtime.results.outputs import MASK, Output
from mapsam_runtime.results.record import (
    BundleRecord,
    InputRecord,
    Record,
    VectorOutput,
    get_utc_now,
)
from mapsam_runtime.results.result_files import ResultFiles, get_size_and_mtime
from mapsam_runtime.sheets.source import Sheet, Source
from mapsam_runtime.tiling.scale import Scale

_MAX_PREVIOUS_PATHS = 8


def create_record(
    files: ResultFiles,
    sheet: Sheet,
    predictor: Predictor,
    settings: InferenceSettings,
    scale: Scale,
    statistics: MaskStatistics,
    is_immutable: bool,
) -> Record:
    """Create the record of a newly predicted mask, with empty `file_hashes`."""
    source, backend, old_record = sheet.source, predictor.backend, files.record
    geometry_stats = predictor.model.get_geometry_stats(files.name.feature)
    return Record(
        input=InputRecord(
            path=source.uri,
            sha256=source.sha256,
            file_signature=source.signature,
            georeferencing_sha256=sheet.georeferencing_sha256,
            page=sheet.page,
            page_count=source.page_count,
            width=sheet.width,
            height=sheet.height,
            pixels_crc32=statistics.overview.checksum,
            previous_paths=_list_previous_paths(old_record.input, source) if old_record else (),
            is_immutable=is_immutable or (old_record is not None and old_record.input.is_immutable),
        ),
        subdirectory=files.name.location.subdirectory,
        bundle=BundleRecord(os.fspath(predictor.path), predictor.sha256, files.name.feature),
        versions=_get_versions() | {backend.name: backend.version},
        backend=backend.name,
        precision=backend.precision,
        device=backend.device,
        settings=settings,
        scale=scale,
        finished_at=get_utc_now(),
        elapsed_seconds=0.0,
        pixel_counts=statistics.pixel_counts,
        review=statistics.review_statistics,
        geometry_stats=geometry_stats and geometry_stats.scale_by(1 / scale.mean),
        control_points=sheet.georeferencing.control_point_fit,
        warnings=sheet.warnings,
        file_hashes={},
    )


def update_input(record: Record, source: Source, settings: InferenceSettings) -> Record:
    """Store the new path and signature of `source`, so that the next run need not hash it."""
    old_input = record.input
    if old_input.path != source.uri and not (is_missing(old_input.path) or has_changed(old_input)):
        return record  # `source` is a copy, and the original still exists.
    new_input = replace(old_input, path=source.uri, file_signature=source.signature)
    new_input = replace(new_input, previous_paths=_list_previous_paths(old_input, source))
    settings = replace(record.settings, crs=settings.crs, transformation=settings.transformation)
    return replace(record, input=new_input, settings=settings)


def add_staged_output(
    record: Record, files: ResultFiles, output: Output, vector_output: VectorOutput | None = None
) -> Record:
    """Return `record` with the hashes of the staged files of `output`."""
    file_hashes = dict(record.file_hashes)
    for suffix in output.all_suffixes:
        file_hashes.pop(suffix, None)
        if (staged_path := files.get_staged_path(suffix)).exists():
            file_hashes[suffix] = hash_file(staged_path)
    if output == MASK:
        record = replace(record, mask_signature=get_size_and_mtime(files.get_staged_path(MASK)))
    if vector_output:
        record = replace(record, vectors=record.vectors | {output.suffix: vector_output})
    return replace(record, file_hashes=file_hashes)


def remove_vector_outputs(record: Record, suffixes: list[str]) -> Record:
    file_hashes, vectors = dict(record.file_hashes), dict(record.vectors)
    for suffix in suffixes:
        file_hashes.pop(suffix, None)
        del vectors[suffix]
    return replace(record, file_hashes=file_hashes, vectors=vectors)


def _list_previous_paths(input_record: InputRecord, source: Source) -> tuple[str, ...]:
    paths = dict.fromkeys([input_record.path, *input_record.previous_paths])
    return tuple(path for path in paths if path != source.uri)[:_MAX_PREVIOUS_PATHS]


@cache
def _get_versions() -> dict[str, str]:
    return {"mapsam-edge": version("mapsam-edge"), "gdal": rasterio.__gdal_version__}
