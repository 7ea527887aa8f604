"""The interface of all sheet sources: a URI, a change signature, and pages of pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, Self

import msgspec
from rasterio.crs import CRS

from mapsam_runtime.arrays import Array, Mask, Pixels
from mapsam_runtime.errors import SheetError, TooLargeError
from mapsam_runtime.files import hash_json
from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.options import InferenceSettings, SheetOptions
from mapsam_runtime.sheets.orientation import Orientation

STRIP_HEIGHT = 256
MAX_MEGAPIXELS = 5000
MAX_SIDE_LENGTH = 150_000
MAX_PAGES = 1000


class FileSignature(msgspec.Struct, frozen=True):
    """Cheap metadata that changes whenever the sheet or its georeferencing changes."""

    size: int  # Bytes, or pixels for a IIIF image; a stored key
    modified_ns: int
    sidecars: dict[str, int] = msgspec.field(name="side_cars")  # Modification time by file name


@dataclass(frozen=True)
class ReadOptions:
    """User-supplied values for metadata that a file omits or leaves ambiguous."""

    white_level: float | None = None  # The sample value that represents white
    crs: str | None = None  # For a georeferenced sheet without a CRS
    transformation: str | None = None  # The method that fits control points

    @classmethod
    def from_settings(cls, settings: InferenceSettings | SheetOptions) -> Self:
        return cls(settings.white_level, settings.crs, settings.transformation)


class Window(NamedTuple):
    """A rectangle on a sheet's stored pixel grid."""

    top: int
    left: int
    height: int
    width: int

    def get_downsampled_shape(self, downsample_factor: int) -> tuple[int, int]:
        return math.ceil(self.height / downsample_factor), math.ceil(self.width / downsample_factor)


@dataclass(frozen=True)
class Strip:
    """The pixels of one window. Invalid pixels, as in a transparent collar, are white."""

    pixels: Pixels  # (rows, columns, 3)
    valid_mask: Mask | None  # (rows, columns); None if the sheet marks no pixel as invalid


class Source(ABC):
    """A document of one or more sheets. Metadata is read on first access, and then cached."""

    uri: str  # Identifies the source in records and messages
    name: str  # The base name of the result files

    @property
    @abstractmethod
    def signature(self) -> FileSignature: ...

    @property
    @abstractmethod
    def sha256(self) -> str:
        """The content hash, which is independent of the path and the modification time."""

    @property
    @abstractmethod
    def page_count(self) -> int: ...

    @abstractmethod
    def open_page(self, page_number: int, read_options: ReadOptions) -> "Sheet":
        """`page_number` starts at 1."""

    @abstractmethod
    def is_unmodified(self) -> bool:
        """Whether the content is unchanged since `signature` was read."""


class UnreadableSource(Source):
    """A placeholder that raises `error` on access, and so is reported as a failed sheet."""

    def __init__(self, uri: str, error: SheetError) -> None:
        self.uri, self.name, self.error = uri, PurePath(uri).name, error

    @property
    def signature(self) -> FileSignature:
        raise self.error

    @property
    def sha256(self) -> str:
        raise self.error

    @property
    def page_count(self) -> int:
        raise self.error

    def open_page(self, page_number: int, read_options: ReadOptions) -> "Sheet":
        raise self.error

    def is_unmodified(self) -> bool:
        return False


class Sheet(ABC):
    """One page, as 8-bit sRGB on its stored pixel grid. No file stays open between reads."""

    source: Source
    page: int
    height: int
    width: int
    georeferencing = Georeferencing()
    orientation = Orientation()
    ppi: tuple[float, float] | None = None  # (x, y)
    outline: Array | None = None  # The map's vertices in pixels, if the source defines them
    warnings: tuple[str, ...] = ()  # For the user, such as an ignored sidecar

    def __str__(self) -> str:
        return format_page_name(self.source.uri, self.page)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @abstractmethod
    def read_windows(
        self, windows: Sequence[Window], downsample_factor: int = 1
    ) -> Generator[Strip]:
        """Yield each window, with its size divided by `downsample_factor` and rounded up.

        Some formats decode only sequentially, so sort `windows` from top to bottom.
        """

    @abstractmethod
    def read_strips(self, scale: float = 1.0) -> Generator[Strip]:
        """Yield full-width strips of `STRIP_HEIGHT` rows from the top. The last may be shorter.

        With `scale` below 1, a source may fetch the pixels at that scale and upsample them.
        """

    @property
    def georeferencing_sha256(self) -> str:
        """The hash of `georeferencing` and `outline`."""
        sha256 = self.georeferencing.sha256
        return sha256 if self.outline is None else hash_json([sha256, self.outline.tolist()])

    def apply_read_options(self, read_options: ReadOptions) -> None:
        crs, fit_method = read_options.crs, read_options.transformation
        georeferencing = self.georeferencing.apply_overrides(self.shape, crs, fit_method)
        if crs and not georeferencing.is_georeferenced:
            self.warnings += ("--crs was not used, as the sheet is not georeferenced",)
        if crs and georeferencing.crs and georeferencing.crs != CRS.from_user_input(crs):
            self.warnings += ("--crs was not used, as the sheet declares another CRS",)
        if georeferencing.is_georeferenced and georeferencing.crs is None:
            self.warnings += ("The sheet is georeferenced, but has no CRS; set one with --crs",)
        self.georeferencing = georeferencing

    def get_strip_windows(self) -> list[Window]:
        return split_into_strips(self.height, self.width)

    def validate_size(self) -> None:
        if self.height * self.width > MAX_MEGAPIXELS * 1e6 or max(self.shape) > MAX_SIDE_LENGTH:
            raise TooLargeError(
                f"the size of {self.width:,} x {self.height:,} px exceeds the limit of "
                f"{MAX_MEGAPIXELS:,} megapixels or {MAX_SIDE_LENGTH:,} px/side; split the sheet.",
                path=self,
            )


def split_into_strips(height: int, width: int, strip_height: int = STRIP_HEIGHT) -> list[Window]:
    top_rows = range(0, height, strip_height)
    return [Window(top, 0, min(strip_height, height - top), width) for top in top_rows]


def is_url(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def format_page_name(source_name: str, page_number: int) -> str:
    return source_name if page_number == 1 else f"{source_name}, page {page_number}"
