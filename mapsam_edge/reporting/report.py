"""`report`: an HTML page that opens offline, and the same rows as CSV."""

import dataclasses
import os
from pathlib import Path

from mapsam_edge.common.progress import ProgressCallback, ignore_progress
from mapsam_edge.project.review import read_review
from mapsam_edge.reporting.csv_report import write_csv_report
from mapsam_edge.reporting.html_report import write_html_report
from mapsam_edge.reporting.path_shortener import PathShortener
from mapsam_edge.reporting.ranking import rank_results
from mapsam_edge.reporting.tile_export import export_tiles
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.results.status import read_results_status


@dataclasses.dataclass(frozen=True)
class Report:  # The field names are public.
    page: Path  # report.html
    table: Path  # report.csv
    done: int
    failed: int
    waiting: int  # Not yet processed, or the scan was modified after inference
    is_interrupted: bool  # A run is in progress, or was interrupted.
    tiles: int
    problems: list[str]  # An error message for each sheet whose tiles could not be exported


def report(
    folder: StrPath,
    *,
    tiles: StrPath | None = None,
    top: int = 10,
    progress: ProgressCallback = ignore_progress,
) -> Report:
    """Write report.html and report.csv, with the sheets in descending review priority.

    Args:
        folder: The output directory of `infer`. The report is written to the same directory.
        tiles: A directory for uncertain windows as tiles and masks, to correct and train on.
        top: The number of highest-ranked sheets to export tiles from.
        progress: Called with a status message and the completed fraction.
    """
    results_directory = Path(os.path.abspath(folder))
    status = read_results_status(results_directory)
    status_counts = len(status.completed), len(status.failed), len(status.waiting)
    if not any(status_counts):
        raise InputError("there are no results; pass the output directory of `infer`.", path=folder)
    status = dataclasses.replace(status, completed=rank_results(status.completed))
    review, shortener = read_review(results_directory), PathShortener(results_directory, status)
    for result in status.completed:
        result.review_status = review.get_status(result)
    html_path, csv_path = Path(folder, "report.html"), Path(folder, "report.csv")
    write_html_report(results_directory / html_path.name, status, shortener)
    write_csv_report(csv_path, status, shortener)
    progress("Wrote the report", 1.0 if tiles is None else 0.5)
    tile_summary = (0, []) if tiles is None else export_tiles(status.completed, top, Path(tiles))
    is_interrupted = bool(status.interrupted_run_starts)
    return Report(html_path, csv_path, *status_counts, is_interrupted, *tile_summary)
