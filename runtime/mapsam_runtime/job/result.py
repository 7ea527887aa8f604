"""The public result of one page and feature."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from mapsam_runtime.sheets.source import Source, is_url

Status = Literal["done", "skipped", "failed"]


class AppliedScale(TypedDict):
    x: float
    y: float
    source: str


@dataclass
class Result:
    """The outcome of one page of a sheet, for one feature. Only requested outputs have a path.

    The field names are public API and `--json` keys.
    """

    input: Path | str  # A file, or a IIIF URL
    feature: str
    status: Status
    page: int = 1
    error: str | None = None
    may_pass_later: bool | None = None  # True if the error is transient, so a retry may succeed
    mask: Path | None = None
    preview: Path | None = None
    record: Path | None = None
    vectors: Path | None = None  # The first requested geometry type
    lines: Path | None = None
    polygons: Path | None = None
    probabilities: Path | None = None
    written: list[str] | None = None  # The suffixes of the outputs that this run wrote
    found_share: float | None = None  # The foreground fraction of the valid pixels
    totals: dict[str, float] | None = None  # Such as {"lines": 12, "length_m": 29300}
    notes: list[str] | None = None  # Warnings, such as an unused sidecar
    control_points: dict[str, Any] | None = None  # `method`, `points` and `residual_px`
    backend: str | None = None
    precision: str | None = None
    scale: AppliedScale | None = None
    seconds: float | None = None
    further_pages: list["Result"] = field(default_factory=list)
    further_features: list["Result"] = field(default_factory=list)
    exception: Exception | None = field(default=None, repr=False, compare=False)  # Not in JSON

    def to_json(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        del fields["further_pages"], fields["further_features"]
        fields.pop("exception", None)
        return json.dumps(fields, default=os.fspath)


def to_result_input(source: Source) -> Path | str:
    return source.uri if is_url(source.uri) else Path(source.uri)
