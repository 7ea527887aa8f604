"""Discovery of sheets in files, directories and IIIF documents."""

import glob
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.results.naming import is_output_name
from mapsam_runtime.results.outputs import RECORD_SUFFIX
from mapsam_runtime.sheets import header
from mapsam_runtime.sheets.factory import SHEET_EXTENSIONS, create_source
from mapsam_runtime.sheets.sidecars import DirectoryListing
from mapsam_runtime.sheets.source import Source, UnreadableSource, is_url
from mapsam_runtime.win32 import resolve_real_path, to_extended_path, to_plain_path

_MAX_SMALL_FILE_BYTES = 1 << 20
_OS_DIRECTORIES = {"$recycle.bin", "system volume information", "@eadir", "__macosx", "lost+found"}
_AUXILIARY_SUFFIXES = ".ovr", ".msk", ".tmp", ".part"  # Overviews, masks and temporary files
# Files whose signature is not read. "w" matches world files.
_IGNORED_SUFFIXES = ".json", ".xml", ".txt", ".gpkg", ".geojson", ".prj", "w", *_AUXILIARY_SUFFIXES

type ExclusionCallback = Callable[[str, str], None]  # Receives the URI and the reason.


@dataclass(frozen=True)
class DiscoveredSource:
    source: Source
    relative_directory: str  # Below the output directory; ignored if the source has results.


def log_exclusion(uri: str, reason: str) -> None:
    logging.getLogger("mapsam_edge").warning("Left out %s: %s.", uri, reason)  # Public status


def is_sheet_name(filename: str) -> bool:
    is_sheet_type = filename.lower().endswith(SHEET_EXTENSIONS)
    return is_sheet_type and not (filename.startswith((".", "~$")) or is_output_name(filename))


def is_iiif(uri: StrPath) -> bool:
    return is_url(os.fspath(uri)) or os.fspath(uri).lower().endswith((".json", ".jsonld"))


def to_path_list(paths: StrPath | Sequence[StrPath]) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def find_sheets(
    inputs: StrPath | Sequence[StrPath], on_excluded: ExclusionCallback = log_exclusion
) -> list[DiscoveredSource]:
    """Return all sources in `inputs`. Raise `InputError` if no readable source exists."""
    sheets = list(InputScanner(inputs, on_excluded).discover_sources())
    sources = [sheet.source for sheet in sheets]
    for source in sources:
        if not isinstance(source, UnreadableSource) and source_exists(source.uri):
            return sheets
    for source in sources:
        if isinstance(source, UnreadableSource):
            raise InputError(str(source.error)) from source.error
    uris = ", ".join(map(str, to_path_list(inputs)[:3]))
    raise InputError(f"no {header.SUPPORTED_FORMATS} file was found; check the path.", path=uris)


def resolve_sources(uri: StrPath) -> list[Source]:
    """Return the single source of a file, or the sources that a IIIF document lists."""
    return [sheet.source for sheet in find_sheets(uri)] if is_iiif(uri) else [create_source(uri)]


def are_small_files(sheets: Sequence[DiscoveredSource]) -> bool:
    """Return whether a sample of about 50 `sheets` are all local files of at most 1 MiB."""
    for sheet in sheets[:: len(sheets) // 50 or 1]:
        with suppress(OSError):  # The error is reported when the sheet is processed.
            uri = sheet.source.uri
            if is_url(uri) or os.path.getsize(uri) > _MAX_SMALL_FILE_BYTES:
                return False
    return True


def source_exists(uri: str) -> bool:
    return is_url(uri) or os.path.lexists(to_extended_path(Path(uri)))


class InputScanner:
    """Discovers sources. Each `relative_directory` starts at the common ancestor of `inputs`."""

    def __init__(self, inputs: StrPath | Sequence[StrPath], on_excluded: ExclusionCallback) -> None:
        uris = [uri for pattern in to_path_list(inputs) for uri in _expand_glob(pattern)]
        self._iiif_uris = [uri for uri in uris if is_iiif(uri) and not os.path.isdir(uri)]
        paths = [Path(os.path.abspath(uri)) for uri in uris if uri not in self._iiif_uris]
        # Missing paths are included, so that the output locations of the other inputs are stable.
        self._directory_by_path = {
            path: path if os.path.isdir(to_extended_path(path)) else path.parent for path in paths
        }
        self._root_by_drive: dict[str, str] = {}
        for directory in self._directory_by_path.values():
            root = self._root_by_drive.get(directory.anchor, directory)
            self._root_by_drive[directory.anchor] = os.path.commonpath([root, directory])
        self._on_excluded = on_excluded
        self._excluded_uris: set[str] = set()

    def discover_sources(self) -> Iterator[DiscoveredSource]:
        """Yield each source once. An unlistable directory becomes a source that fails to open."""
        seen_uris: set[str] = set()
        for sheet in (*self._scan_paths(), *self._scan_iiif_documents()):
            if sheet.source.uri not in seen_uris:
                seen_uris.add(sheet.source.uri)
                yield sheet

    def _scan_paths(self) -> Iterator[DiscoveredSource]:
        visited_paths: set[str] = set()
        listings: dict[Path, DirectoryListing] = {}
        for path, directory in self._directory_by_path.items():
            if path == directory:
                sources = self._scan_directory(path, visited_paths)
            else:
                if directory not in listings:
                    extended_path = to_extended_path(directory)
                    listings[directory] = DirectoryListing.from_directory(extended_path)
                sources = iter([create_source(path, listings[directory])])
            for source in sources:
                subdirectory = os.path.dirname(source.uri)[len(self._root_by_drive[path.anchor]) :]
                yield DiscoveredSource(source, subdirectory.replace(os.sep, "/").lstrip("/"))

    def _scan_iiif_documents(self) -> Iterator[DiscoveredSource]:
        for uri in self._iiif_uris:
            from mapsam_runtime.sheets.iiif.documents import list_images

            for image in list_images(uri if is_url(uri) else os.path.abspath(uri)):
                if image.skipped_view_count:
                    description = f"{image.skipped_view_count} other views of {image.source.uri}"
                    self._report_exclusion(description, "only the first image of a canvas is read")
                yield DiscoveredSource(image.source, image.directory)

    def _scan_directory(self, directory: Path, visited_paths: set[str]) -> Iterator[Source]:
        visited_paths.add(resolve_real_path(directory))
        try:
            with os.scandir(to_extended_path(directory)) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError:
            yield create_source(directory)
            return
        sibling_names = {entry.name for entry in entries}
        listing = DirectoryListing(sibling_names)
        for entry in entries:
            if _is_directory(entry):
                is_system = entry.name.startswith(".") or entry.name.lower() in _OS_DIRECTORIES
                # A symbolic link can point to an ancestor directory.
                if not is_system and resolve_real_path(directory / entry.name) not in visited_paths:
                    yield from self._scan_directory(directory / entry.name, visited_paths)
            elif is_sheet_name(entry.name):
                yield create_source(directory / entry.name, listing)
            elif reason := _get_exclusion_reason(entry, sibling_names):
                self._report_exclusion(os.fspath(to_plain_path(Path(entry.path))), reason)

    def _report_exclusion(self, uri: str, reason: str) -> None:
        if uri not in self._excluded_uris:
            self._excluded_uris.add(uri)
            self._on_excluded(uri, reason)


def _get_exclusion_reason(entry: os.DirEntry[str], sibling_names: set[str]) -> str | None:
    """Return None if `entry` is certainly not a scan, and so requires no warning."""
    filename, hint = entry.name.lower(), "pass its path explicitly to process it"
    if format_name := header.UNSUPPORTED_FORMATS.get(os.path.splitext(filename)[1]):
        return None if filename.startswith(".") else f"{format_name} is not a supported format"
    if filename.startswith((".", "~$")) or filename.endswith(_IGNORED_SUFFIXES):
        return None
    if is_output_name(entry.name):
        prefix = entry.name.rsplit(".", 2)[0]
        has_record = bool({f"{prefix}.{RECORD_SUFFIX}", f".{prefix}.partial"} & sibling_names)
        is_result = has_record or any(f"{suffix}." in filename[:-4] for suffix in SHEET_EXTENSIONS)
        return None if is_result else f"the filename has a result suffix; {hint}"
    try:
        if not entry.is_file():
            return None
        with open(entry.path, "rb") as file:
            driver = header.detect_driver(file.read(header.SIGNATURE_BYTES))
    except OSError:
        return None
    return f"the image has an unknown extension; {hint}" if driver else None


def _expand_glob(pattern: StrPath) -> list[str]:
    """Expand wildcards such as `*.tif`, which Windows shells pass to the program unexpanded."""
    path = os.fspath(pattern)
    return [path] if source_exists(path) else sorted(glob.glob(path)) or [path]


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link loop, or a link target without read permission.
        return False
