"""Detects which outputs of a page are missing or stale."""

from dataclasses import dataclass

from msgspec.structs import replace

from mapsam_runtime.errors import SheetError
from mapsam_runtime.options import InferenceSettings, SheetOptions
from mapsam_runtime.results.edits import is_edited, is_nonempty_file
from mapsam_runtime.results.identity import has_content, has_georeferencing, has_signature
from mapsam_runtime.results.outputs import CONFIDENCE, MASK, Dependency, Output, select_outputs
from mapsam_runtime.results.record import Record
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.results.saved_mask import open_raster
from mapsam_runtime.sheets.source import ReadOptions, Source, is_url


@dataclass(frozen=True)
class OutputPlan:
    outputs: list[Output]  # The outputs to write
    replaces_all: bool  # Any existing results are from another scan, bundle or settings.

    def has_dependency(self, dependency: Dependency) -> bool:
        return any(output.dependency is dependency for output in self.outputs)


def plan_outputs(
    files: ResultFiles,
    source: Source,
    bundle_sha256: str,
    settings: InferenceSettings,
    options: SheetOptions,
) -> OutputPlan:
    """The backend and library versions are ignored: they produce the same mask within tolerance."""
    requested_outputs, record = select_outputs(options), files.record
    if (
        record is None
        or record.bundle.sha256 != bundle_sha256
        or not _has_settings(record, settings)
        or not _is_same_sheet(source, record, options)
    ):
        return OutputPlan([*requested_outputs, CONFIDENCE], replaces_all=True)
    if not _is_reusable(files, record, MASK, options.overwrite):
        return OutputPlan([*requested_outputs, CONFIDENCE], replaces_all=False)

    mask_sha256 = files.get_mask_sha256()
    if mask_sha256 != record.file_hashes[MASK.suffix]:
        try:
            open_raster(files.get_path(MASK))
        except SheetError as error:
            detail = "this mask is truncated or corrupt; restore it, or pass --overwrite."
            raise SheetError(detail, path=files.get_path(MASK)) from error
    stale_outputs = [
        output
        for output in requested_outputs
        if not _is_reusable(files, record, output, options.overwrite)
        or is_from_other_mask(record, output.suffix, mask_sha256)
        or has_other_postprocessing(record, output.suffix, options)
    ]
    return OutputPlan(stale_outputs, replaces_all=False)


def _is_same_sheet(source: Source, record: Record, options: SheetOptions) -> bool:
    """Return True if `source` has the content and the georeferencing in `record`."""
    settings, read_options = record.settings, ReadOptions.from_settings(options)
    overrides = settings.crs, settings.transformation
    if overrides == (options.crs, options.transformation) and has_signature(source, record.input):
        return True
    if options.keep_earlier and has_pending_sidecar(source, record):
        return True
    return has_content(source, record.input) and has_georeferencing(source, record, read_options)


def has_pending_sidecar(source: Source, record: Record) -> bool:
    """Return True if a sidecar was replaced before its scan, as when a scanner reuses a name."""
    old_signature, new_signature = record.input.file_signature, source.signature
    is_same_scan = old_signature.size == new_signature.size
    is_same_scan &= old_signature.modified_ns == new_signature.modified_ns
    has_new_sidecar = not old_signature.sidecars.items() <= new_signature.sidecars.items()
    return is_same_scan and has_new_sidecar and record.input.is_immutable and not is_url(source.uri)


def is_from_other_mask(record: Record, suffix: str, mask_sha256: str) -> bool:
    return suffix in record.vectors and record.vectors[suffix].mask_sha256 != mask_sha256


def has_other_postprocessing(record: Record, suffix: str, options: SheetOptions) -> bool:
    vector_output = record.vectors.get(suffix)
    return vector_output is not None and vector_output.postprocessing != options.postprocessing


def _has_settings(record: Record, settings: InferenceSettings) -> bool:
    old_settings = record.settings
    # `crs` and `transformation` matter only if they change the georeferencing (`_is_same_sheet`).
    settings = replace(settings, crs=old_settings.crs, transformation=old_settings.transformation)
    if old_settings.white_level is None:  # The sheet was readable without a white level.
        settings = replace(settings, white_level=None)
    return old_settings == settings


def _is_reusable(files: ResultFiles, record: Record, output: Output, overwrite: bool) -> bool:
    """A user-edited file is reusable, unless `overwrite` is set."""
    path = files.get_path(output)
    if output.suffix not in record.file_hashes or not is_nonempty_file(path):
        return False
    return not (overwrite and is_edited(path, [record.file_hashes[output.suffix]]))
