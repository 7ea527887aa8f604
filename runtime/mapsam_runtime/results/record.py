"""The record of one page's results: their provenance, and the data to detect stale outputs."""

import errno
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from mapsam_runtime.georef.georeferencing import ControlPointFit
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import InferenceSettings, Postprocessing
from mapsam_runtime.results import versioned_json
from mapsam_runtime.results.outputs import MASK, VECTORS
from mapsam_runtime.sheets.source import FileSignature
from mapsam_runtime.tiling.scale import Scale

Count = Annotated[int, Meta(ge=0)]
PageNumber = Annotated[int, Meta(ge=1)]
Suffix = Annotated[str, Meta(pattern=r"^\w[\w.]*\Z")]  # Prevents path traversal.


class InputRecord(Struct, frozen=True, kw_only=True):
    path: str
    sha256: str
    file_signature: FileSignature = field(name="stamp")
    georeferencing_sha256: str
    page: PageNumber
    page_count: PageNumber = field(name="pages")
    width: Count
    height: Count
    pixels_crc32: int | None  # Unaffected by changes to the file's tags
    previous_paths: tuple[str, ...] = field(name="earlier_paths", default=())
    # If True, new content at `path` is a new sheet, not a rescan (as in a watched directory).
    is_immutable: bool = field(name="is_kept", default=False)


class BundleRecord(Struct, frozen=True):
    path: str
    sha256: str
    feature: str


class PixelCounts(Struct, frozen=True):
    valid: Count = field(name="examined")
    predicted: Count = field(name="found")


class WindowOrigin(Struct, frozen=True):
    x: Count
    y: Count


class ReviewStatistics(Struct, frozen=True):
    uncertainty: float  # 1 minus the expected IoU under the predicted probabilities
    expected_error_pixels: Count = field(name="wrong_pixels")
    edge_density: float | None = field(name="ink")  # Of high-contrast pixels; 0 if blank
    uncertain_windows: list[WindowOrigin] = field(name="places")


class VectorOutput(Struct, frozen=True):
    """Metadata of one vector file."""

    mask_sha256: str  # The mask's hash at vectorisation time, including any user edits
    geometry_count: Count | None = field(name="shapes", default=None)
    total_size: float | None = field(name="total", default=None)
    # The quantity of `total_size`: length_m, area_m2, length_px or area_px
    size_field: str | None = field(name="measure", default=None)
    georeferencing_source: str | None = field(name="placed_by", default=None)  # From --sheet
    postprocessing: Postprocessing = field(name="cleaning", default=Postprocessing())


class Record(Struct, frozen=True, kw_only=True):
    input: InputRecord
    subdirectory: str | None = field(name="folder")  # In the output directory; None from 0.1.0
    bundle: BundleRecord
    versions: dict[str, str]
    backend: str
    precision: str
    device: str
    settings: InferenceSettings
    scale: Scale
    finished_at: Annotated[datetime, Meta(tz=True)] = field(name="finished")
    elapsed_seconds: float = field(name="seconds")
    pixel_counts: PixelCounts = field(name="pixels")
    review: ReviewStatistics
    geometry_stats: GeometryStats | None = field(name="form", default=None)  # In sheet pixels
    control_points: ControlPointFit | None = None
    warnings: tuple[str, ...] = field(name="notes", default=())  # Such as an unused sidecar
    file_hashes: dict[Suffix, str] = field(name="results")  # SHA-256
    # Size and mtime. If they are unchanged, the mask is not hashed again.
    mask_signature: tuple[int, int] | None = field(name="mask_stamp", default=None)
    vectors: dict[Suffix, VectorOutput] = {}

    def belongs_to_subdirectory(self, subdirectory: str) -> bool:
        """Return False if this record, found in `subdirectory`, is of a nested output directory."""
        if self.subdirectory is not None:
            return self.subdirectory == subdirectory
        scan_directory = PurePath(self.input.path).parent.as_posix()
        return not subdirectory or scan_directory.endswith(f"/{subdirectory}")

    @property
    def foreground_fraction(self) -> float:
        return self.pixel_counts.predicted / max(1, self.pixel_counts.valid)


def infer_geometry_type(records: Iterable[Record]) -> GeometryType | None:
    """Return the geometry type that all vector files of `records` have, else the labels' type."""
    records = list(records)
    suffixes = {suffix for record in records for suffix in record.vectors}
    vectorised_types = {key[0] for key, output in VECTORS.items() if output.suffix in suffixes}
    if len(vectorised_types) == 1:
        return vectorised_types.pop()
    all_stats = (record.geometry_stats for record in records)
    return next((stats.geometry_type for stats in all_stats if stats), None)


def get_utc_now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def read_record(path: Path) -> Record:
    return versioned_json.read_versioned_json(path, Record, [_migrate_version_1])


def try_read_record(path: Path) -> Record | None:
    """Return None if the record at `path` is missing or corrupt."""
    try:
        return read_record(path)
    except versioned_json.CorruptFileError:
        return None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return None


def write_record(path: Path, record: Record) -> None:
    versioned_json.write_versioned_json(path, "record", record, version=2)


def _migrate_version_1(content: dict[str, Any]) -> None:
    """The strings are stored keys; see the `field(name=...)` mappings above."""
    content["input"]["pixels_crc32"] = content["folder"] = None
    review, file_hashes = content["review"], content["results"]
    expected_error_pixels = review["uncertainty"] * content["pixels"]["found"]
    review |= {"wrong_pixels": round(expected_error_pixels), "ink": None}
    content["vectors"] = {
        output.suffix: {"mask_sha256": file_hashes[MASK.suffix]}
        for output in VECTORS.values()
        if output.suffix in file_hashes
    }
