"""`review.json`: the review status of each result, and the project with the corrections."""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from mapsam_runtime.files import atomic_write, get_hidden_sibling_path
from mapsam_runtime.locks import acquire_lock
from mapsam_runtime.results.outputs import MASK
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.results.versioned_json import read_versioned_json, write_versioned_json

REVIEW_FILENAME = "review.json"
_LOCK_SUFFIX = "turn"  # Stored file suffix; other versions must lock the same file.
ReviewStatus = Literal["good", "wrong"]  # Stored values


class ReviewEntry(Struct, frozen=True):
    status: ReviewStatus = field(name="verdict")  # Stored key
    mask_sha256: str  # The hash of the unedited mask. A different hash invalidates `status`.


class Review(Struct, frozen=True):
    project: str | None = None  # Relative path of the studio project that corrects these results
    # Keyed by `CompletedResult.prefix`. "marks" is the stored key.
    entries: dict[str, ReviewEntry] = field(name="marks", default_factory=dict)

    def get_status(self, result: CompletedResult) -> ReviewStatus | None:
        entry = self.entries.get(result.prefix)
        mask_sha256 = result.record.file_hashes.get(MASK.suffix)
        return entry.status if entry and entry.mask_sha256 == mask_sha256 else None


def read_review(results_directory: Path) -> Review:
    path, hint = results_directory / REVIEW_FILENAME, "restore it from a backup, or remove it"
    return read_versioned_json(path, Review, [], hint) if path.exists() else Review()


def set_review_project(results_directory: Path, relative_path: str) -> None:
    results_directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(get_hidden_sibling_path(results_directory / REVIEW_FILENAME, _LOCK_SUFFIX)):
        review = read_review(results_directory)
        _write_review(results_directory, replace(review, project=relative_path))


def set_review_status(
    results_directory: Path, result: CompletedResult, status: ReviewStatus | None
) -> None:
    with acquire_lock(get_hidden_sibling_path(results_directory / REVIEW_FILENAME, _LOCK_SUFFIX)):
        review = read_review(results_directory)
        review.entries.pop(result.prefix, None)
        if status:
            mask_sha256 = result.record.file_hashes[MASK.suffix]
            review.entries[result.prefix] = ReviewEntry(status, mask_sha256)
        _write_review(results_directory, review)


def _write_review(results_directory: Path, review: Review) -> None:
    with atomic_write(results_directory / REVIEW_FILENAME) as temporary_path:
        write_versioned_json(temporary_path, "review", review, version=1)
