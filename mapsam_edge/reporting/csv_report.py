"""Writes report.csv."""

import csv
import os
import re
from pathlib import Path

from mapsam_edge.reporting.path_shortener import PathShortener
from mapsam_runtime.files import atomic_write
from mapsam_runtime.results.outputs import MASK
from mapsam_runtime.results.status import CompletedResult, IncompleteResult, ResultsStatus
from mapsam_runtime.sheets.source import format_page_name

# Public column names: "need" is the review priority, and "mark" the review status.
_COLUMNS = (
    "rank", "status", "sheet", "feature", "need", "uncertainty", "found_percent", "note",
    "input", "mask", "bundle", "bundle_sha256", "finished", "vectors", "mark",
)  # fmt: skip

type _Row = dict[str, str | float]


def write_csv_report(path: Path, status: ResultsStatus, shortener: PathShortener) -> None:
    rows = [_build_incomplete_row(result, shortener) for result in status.failed + status.waiting]
    for rank, result in enumerate(status.completed, 1):
        rows.append(_build_completed_row(rank, result, shortener))
    # Excel reads UTF-8 only if the file has a byte-order mark.
    with (
        atomic_write(path) as temp_path,
        temp_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows({key: _escape_formula(row[key]) for key in row} for row in rows)


def _build_incomplete_row(result: IncompleteResult, shortener: PathShortener) -> _Row:
    return {
        "status": result.status,
        "sheet": format_page_name(shortener.shorten_paths(result.uri), result.page),
        "feature": result.feature,
        "note": shortener.shorten_paths(result.message),
        "input": shortener.shorten_paths(result.uri),
    }


def _build_completed_row(rank: int, result: CompletedResult, shortener: PathShortener) -> _Row:
    record = result.record
    return {
        "rank": rank,
        "status": "done",
        "sheet": result.display_name,
        "feature": record.bundle.feature,
        "need": round(result.review_priority),
        "uncertainty": record.review.uncertainty,
        "found_percent": round(100 * record.foreground_fraction, 3),
        "note": result.message,
        "input": shortener.shorten_paths(record.input.path),
        "mask": f"{result.prefix}.{MASK.suffix}",
        "bundle": os.path.basename(record.bundle.path),
        "bundle_sha256": record.bundle.sha256,
        "finished": record.finished_at.isoformat(),
        "vectors": " | ".join(f"{result.prefix}.{suffix}" for suffix in record.vectors),
        "mark": result.review_status or "",
    }


def _escape_formula(value: str | float) -> str | float:
    """Insert an apostrophe wherever a spreadsheet would start a formula, also after a ";"."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+@-])", r"\1'", value)
