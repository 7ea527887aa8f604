"""The record of a model's training images, used to exclude them from the test set."""

from collections.abc import Iterable, Mapping
from typing import Any

from mapsam_edge.labels.loader import LabelledSheet

PROVENANCE_KEY = "learned_from"  # Stored key in `Bundle.source` and `Checkpoint.training`

# Per image: a prefix of the file's SHA-256, then the labelled window's top, left, height and width
type Provenance = list[list[Any]]


def build_provenance(sheets: Iterable[LabelledSheet]) -> Provenance:
    return [[_get_fingerprint(sheet), *sheet.window] for sheet in sheets]


def get_provenance(metadata: Mapping[str, Any]) -> Provenance:
    return list(metadata.get(PROVENANCE_KEY, []))


def exclude_training_sheets(
    sheets: Iterable[LabelledSheet], provenance: Provenance
) -> list[LabelledSheet]:
    """Return the `sheets` whose window overlaps no training window of the same file."""
    training_windows: dict[str, list[list[int]]] = {}
    for fingerprint, *window in provenance:
        training_windows.setdefault(fingerprint, []).append(window)
    return [
        sheet
        for sheet in sheets
        if not any(
            -sheet.window.height < sheet.window.top - top < height
            and -sheet.window.width < sheet.window.left - left < width
            for top, left, height, width in training_windows.get(_get_fingerprint(sheet), [])
        )
    ]


def _get_fingerprint(labelled_sheet: LabelledSheet) -> str:
    return labelled_sheet.sheet.source.sha256[:16]
