"""The entry points of the train, infer and merge tasks, each of which runs in a `Worker`."""

import time

from mapsam_edge.common.optional_dependencies import require_extra
from mapsam_edge.inference.batch import infer
from mapsam_edge.merging.merge import NoMergeableSheetsError, merge
from mapsam_edge.merging.sheet_archive import write_sheet_archive
from mapsam_edge.project.project import Project
from mapsam_edge.training.events import Phase, ProgressEvent, ValidationSource
from mapsam_edge.web.studio.worker import StatusReporter
from mapsam_runtime.errors import InputError
from mapsam_runtime.results.status import read_results_status

_MAX_MESSAGE_COUNT, _MAX_LOG_LINE_COUNT = 10, 200


def run_train_task(reporter: StatusReporter, project: Project, minutes: float) -> None:
    with require_extra("studio", "Training a model"):
        from mapsam_edge.training.incremental import train_final_model
    start_time = time.monotonic()

    def report_progress(event: ProgressEvent) -> None:
        """Training has a time budget, so progress is the elapsed fraction of `minutes`."""
        elapsed_fraction = min(1, (time.monotonic() - start_time) / (60 * minutes))
        message = "Validating and saving" if event.phase is Phase.SAVING else "Training"
        reporter.report_progress(message, elapsed_fraction)

    result = train_final_model(project, minutes, report_progress, reporter.add_log_lines)
    if result.validation_source is ValidationSource.INCREMENTAL_MODEL:
        prefix = "On the validation set, before the final training run"
    else:
        prefix = "On a validation set of a tenth of your labels"
    summaries = [score.format_summary(name) for name, score in result.agreements.items()]
    reporter.add_messages(*(f"{prefix}, {summary}." for summary in summaries), result.advice)
    if feature_names := " and ".join(result.quality_gate.failed_features):
        warning = f"The model has low precision or recall for {feature_names}. Review the results."
        reporter.update_status(warning=warning)


def run_infer_task(reporter: StatusReporter, project: Project) -> None:
    skip_messages: list[str] = []
    results = infer(
        project.model_path,
        project.scans_uri,
        project.results_directory,
        vectors="auto",
        processes=True,
        progress=reporter.report_progress,
        on_left_out=lambda uri, reason: skip_messages.append(f"Excluded {uri}: {reason}."),
    )
    failed_pages = {(result.input, result.page) for result in results if result.error}
    all_pages = {(result.input, result.page) for result in results}
    summary = f"Sheets completed: {len(all_pages - failed_pages):,} of {len(all_pages):,}."
    reporter.add_messages(summary, *_truncate_messages(skip_messages))
    if failed_pages:
        reporter.update_status(warning=f"Sheets failed: {len(failed_pages):,}. See Review.")


def run_merge_task(reporter: StatusReporter, project: Project) -> None:
    geometry_types = {feature.name: feature.geometry_type for feature in project.settings.features}
    results_path, archive_path = project.results_directory, project.ungeoreferenced_layers_path
    if not (results := read_results_status(results_path).completed):
        raise InputError("no result is completed; process the sheets first.", path=results_path)
    on_progress, output_path = reporter.report_progress, project.layers_path
    try:
        merge_result = merge(
            results_path, output_path, vectors=geometry_types, overwrite=True, progress=on_progress
        )
    except NoMergeableSheetsError as error:
        merge_result = error.result
        output_path.unlink(missing_ok=True)
    reporter.add_messages(*map(str, merge_result.layers))
    # `notes` (warnings) and `left_out` (exclusion reasons) are public field names.
    reporter.add_messages(*_truncate_messages(merge_result.failed + merge_result.notes))
    results = [result for result in results if result.display_name in merge_result.unmerged_sheets]
    if not results:
        archive_path.unlink(missing_ok=True)
        return
    warnings = write_sheet_archive(results_path, results, geometry_types, archive_path, on_progress)
    reporter.add_messages(
        f"Sheets with separate layers, which align with their scans in QGIS: {len(results):,}. "
        "Only georeferenced sheets of one edition are merged.",
        *_truncate_messages(warnings),
    )
    reporter.add_log_lines(*merge_result.left_out[:_MAX_LOG_LINE_COUNT])


def _truncate_messages(messages: list[str]) -> list[str]:
    if (omitted_count := len(messages) - _MAX_MESSAGE_COUNT) > 0:
        return [*messages[:_MAX_MESSAGE_COUNT], f"And {omitted_count:,} more."]
    return messages
