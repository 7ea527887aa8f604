"""Writes report.html, a single page that opens offline."""

import os
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import jinja2

from mapsam_edge.reporting.path_shortener import PathShortener
from mapsam_runtime.files import atomic_write
from mapsam_runtime.results.outputs import ALL_OUTPUTS
from mapsam_runtime.results.status import IncompleteResult, ResultsStatus


def write_html_report(path: Path, status: ResultsStatus, shortener: PathShortener) -> None:
    # Most results have the same model and output suffixes, so rows refer to them by index.
    model_indices: dict[str, int] = {}
    suffix_indices: dict[tuple[str, ...], int] = {}
    rows = []
    for result in status.completed:
        bundle, file_hashes = result.record.bundle, result.record.file_hashes
        model_label = f"{bundle.feature}: {os.path.basename(bundle.path)} ({bundle.sha256[:12]})"
        suffixes = tuple(output.suffix for output in ALL_OUTPUTS if output.suffix in file_hashes)
        rows.append(
            [
                result.display_name,
                quote(result.prefix, errors="surrogateescape"),
                model_indices.setdefault(model_label, len(model_indices)),
                suffix_indices.setdefault(suffixes, len(suffix_indices)),
                round(result.review_priority),
                round(100 * result.record.foreground_fraction, 2),
                result.message,
                result.review_status,
            ]
        )

    def format_errors(results: list[IncompleteResult]) -> list[str]:
        return [f"{shortener.shorten_paths(item.message)} ({item.feature})" for item in results]

    messages = {"failed": format_errors(status.failed), "waiting": format_errors(status.waiting)}
    page_data = {"rows": rows, "models": [*model_indices], "suffixes": [*suffix_indices]}
    resources = files("mapsam_edge.reporting")
    template = resources.joinpath("html_report.html").read_text("utf-8")
    html = jinja2.Template(template, autoescape=True).render(
        title=path.parent.name,
        written_at=_format_local_time(datetime.now()),
        interrupted_run_starts=map(_format_local_time, status.interrupted_run_starts),
        status=status,
        megapixels=sum(result.record.pixel_counts.valid for result in status.completed) / 1e6,
        data=page_data | messages,
        script=resources.joinpath("html_report.js").read_text("utf-8"),
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="backslashreplace")


def _format_local_time(timestamp: datetime) -> str:
    return timestamp.astimezone().strftime("%Y-%m-%d at %H:%M")
