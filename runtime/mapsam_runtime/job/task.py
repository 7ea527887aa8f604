"""Plans, stages and commits the outputs of one page and feature."""

from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from mapsam_runtime.job import record_updates, vector_output
from mapsam_runtime.job.result import AppliedScale, Result, to_result_input
from mapsam_runtime.job.staleness import has_pending_sidecar, is_from_other_mask, plan_outputs
from mapsam_runtime.model import GeometryType
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.results.edits import is_edited
from mapsam_runtime.results.mask_statistics import MaskStatistics
from mapsam_runtime.results.outputs import MASK, PREVIEW, PROBABILITIES, VECTORS, Dependency, Output
from mapsam_runtime.results.record import Record
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import Sheet, Source
from mapsam_runtime.tiling.scale import Scale
from mapsam_runtime.vectors.types import VectorisationRequest

_SIDECAR_WARNING = "A changed sidecar may be the next scan's; to apply it, run without --watch"
_NO_VALID_PIXELS_WARNING = "No pixels were processed, as all are transparent or nodata"


class Task:
    def __init__(
        self, predictor: Predictor, source: Source, files: ResultFiles, options: SheetOptions
    ) -> None:
        self.predictor, self.source, self.files = predictor, source, files
        self.settings, feature = options.build_settings(predictor.model), files.name.feature
        self.options = options.resolve_vectors(feature, predictor.model.get_geometry_stats(feature))
        self.plan = plan_outputs(files, source, predictor.sha256, self.settings, self.options)
        # The record to commit; None until the prediction ends if `plan.replaces_all` is set.
        self._record: Record | None = None
        self._has_pending_sidecar = False
        if files.record and not self.plan.replaces_all:
            self._record = record_updates.update_input(files.record, source, self.settings)
            if options.keep_earlier and has_pending_sidecar(source, files.record):
                self._record, self._has_pending_sidecar = files.record, True

    @property
    def record(self) -> Record:
        assert self._record is not None
        return self._record

    @property
    def is_up_to_date(self) -> bool:
        return not self.plan.outputs and self._record == self.files.record

    def validate_preconditions(self, sheet: Sheet) -> None:
        """Raise, before the prediction, any error that is certain to occur after it."""
        if self.plan.outputs:
            sheet.georeferencing.validate_transform(str(sheet), sheet.shape)
        if self.plan.has_dependency(Dependency.MASK) and self.options.vector_format == "geojson":
            sheet.georeferencing.validate_for_geojson(str(sheet))
        if self.options.overwrite or self.files.record is None:
            return
        suffixes = list(self.files.record.file_hashes)
        if not self.plan.replaces_all:
            suffixes = [output.suffix for output in self.plan.outputs if output.suffix in suffixes]
        self.files.raise_if_edited(suffixes)

    def record_new_mask(self, sheet: Sheet, scale: Scale, statistics: MaskStatistics) -> None:
        is_immutable, old_record = self.options.keep_earlier, self._record
        record = record_updates.create_record(
            self.files, sheet, self.predictor, self.settings, scale, statistics, is_immutable
        )
        if old_record:  # The inputs are unchanged, so the other files are still valid.
            record = replace(record, file_hashes=old_record.file_hashes, vectors=old_record.vectors)
        self._record = record

    def record_staged_images(self) -> None:
        for output in self.plan.outputs:
            if output.dependency is not Dependency.MASK:
                self._record = record_updates.add_staged_output(self.record, self.files, output)

    def stage_vectors(self, sheet: Sheet) -> None:
        for output in self.plan.outputs:
            if output.dependency is Dependency.MASK:
                self._stage_vector_file(output, sheet)

    def _stage_vector_file(self, output: Output, sheet: Sheet) -> None:
        record, files, postprocessing = self.record, self.files, self.options.postprocessing
        saved_mask, mask_sha256 = vector_output.open_saved_mask(files, record)
        if sheet_uri := vector_output.get_georeferencing_source(record, output):
            sheet = open_sheet(sheet_uri)
        elif self._has_pending_sidecar:
            sheet = saved_mask.sheet
        feature, geometry_type = files.name.feature, GeometryType(output.name)
        request = VectorisationRequest(
            self.source.name, feature, geometry_type, record.geometry_stats, postprocessing
        )
        staged_path = files.get_staged_path(output)
        metadata = vector_output.vectorise_saved_mask(saved_mask, sheet, staged_path, request)
        metadata = replace(metadata, mask_sha256=mask_sha256, georeferencing_source=sheet_uri)
        self._record = record_updates.add_staged_output(record, files, output, metadata)

    def commit(self, sheet: Sheet, elapsed_seconds: float) -> None:
        subdirectory, warnings = self.files.name.location.subdirectory, sheet.warnings
        if not self.record.pixel_counts.valid:
            warnings = (*warnings, _NO_VALID_PIXELS_WARNING)
        record = replace(self.record, subdirectory=subdirectory, warnings=warnings)
        if MASK in self.plan.outputs:
            stale_suffixes = list(filter(self._should_delete_vectors, record.vectors))
            record = record_updates.remove_vector_outputs(record, stale_suffixes)
            record = replace(record, elapsed_seconds=round(elapsed_seconds, 3))
        self.files.commit(record, self.options.overwrite, delete_untracked=self.plan.replaces_all)
        self._record = record

    def _should_delete_vectors(self, suffix: str) -> bool:
        """Vectors of a replaced mask are deleted, unless they are edited and `overwrite` is off."""
        hashes, path = self.record.file_hashes, self.files.get_path(suffix)
        is_stale = is_from_other_mask(self.record, suffix, hashes[MASK.suffix])
        return is_stale and (self.options.overwrite or not is_edited(path, [hashes[suffix]]))

    def build_result(self) -> Result:
        record, files, options = self.record, self.files, self.options
        vector_paths: dict[GeometryType, Path] = {}
        totals: dict[str, float] = {}
        for geometry_type in options.geometry_types:
            output = VECTORS[geometry_type, options.vector_format]
            vector_paths[geometry_type] = files.get_path(output)
            metadata = record.vectors[output.suffix]
            geometry_count, total_size = metadata.geometry_count, metadata.total_size
            if geometry_count is not None and metadata.size_field and total_size is not None:
                totals |= {output.name: geometry_count, metadata.size_field: total_size}
        return Result(  # The keywords are public field names.
            to_result_input(self.source),
            files.name.feature,
            "done" if self.plan.outputs else "skipped",
            files.name.page,
            mask=files.get_path(MASK),
            preview=files.get_path(PREVIEW) if options.previews else None,
            record=files.record_path,
            vectors=next(iter(vector_paths.values()), None),
            lines=vector_paths.get(GeometryType.LINES),
            polygons=vector_paths.get(GeometryType.POLYGONS),
            probabilities=files.get_path(PROBABILITIES) if options.probabilities else None,
            written=[output.suffix for output in self.plan.outputs],
            found_share=record.foreground_fraction,
            totals=totals or None,
            notes=[*record.warnings, *[_SIDECAR_WARNING] * self._has_pending_sidecar] or None,
            control_points=to_builtins(record.control_points),
            backend=record.backend,
            precision=record.precision,
            scale=AppliedScale(x=record.scale.x, y=record.scale.y, source=record.scale.source),
            seconds=record.elapsed_seconds,
        )
