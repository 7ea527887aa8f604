"""File paths and settings of a studio project."""

import os
from pathlib import Path, PurePath

from msgspec import Struct, field

from mapsam_runtime.files import atomic_write
from mapsam_runtime.model import DEFAULT_LINE_WIDTH, GeometryType
from mapsam_runtime.results.versioned_json import read_versioned_json, write_versioned_json
from mapsam_runtime.sheets.source import is_url

SETTINGS_FILENAME, LABELS_FILENAME = "project.json", "labels.gpkg"


class Feature(Struct, frozen=True):
    name: str
    geometry_type: GeometryType = field(name="kind")  # Stored key
    line_width: float = field(name="width", default=DEFAULT_LINE_WIDTH)  # In pixels


class ProjectSettings(Struct, frozen=True):
    """Paths are relative to the project directory, so that the project is relocatable."""

    scans: str  # Stored key: the path or URL of the scans
    results: str = "results"  # Stored key: the path of the results directory
    is_review: bool = False  # True if `infer` wrote the results; the studio never replaces them.
    features: tuple[Feature, ...] = ()


class Project:
    def __init__(self, directory: Path) -> None:
        self.directory = Path(os.path.abspath(directory))
        self.labels_path = self.directory / LABELS_FILENAME
        self.model_path = self.directory / "model.mapsam"
        self.incremental_model_path = self.directory / "model-so-far.safetensors"  # Public name
        self.layers_path = self.directory / "layers.gpkg"
        self.ungeoreferenced_layers_path = self.directory / "layers-by-sheet.zip"

    @property
    def settings(self) -> ProjectSettings:
        path = self.directory / SETTINGS_FILENAME
        return read_versioned_json(path, ProjectSettings, [], "restore it from a backup")

    def save_settings(self, settings: ProjectSettings) -> None:
        with atomic_write(self.directory / SETTINGS_FILENAME) as temporary_path:
            write_versioned_json(temporary_path, "project", settings, version=1)

    @property
    def scans_uri(self) -> str:
        return resolve_path(self.directory, self.settings.scans)

    @property
    def results_directory(self) -> Path:
        return Path(resolve_path(self.directory, self.settings.results))

    @property
    def scan_root(self) -> Path:
        """The directory to which sheet names are relative."""
        if is_url(uri := self.scans_uri):
            return self.directory
        return Path(uri).parent if os.path.isfile(uri) else Path(uri)


def find_project(path: Path) -> Project | None:
    """Return the project if `path` is a project directory or its `labels.gpkg`."""
    directory = path.parent if path.name == LABELS_FILENAME else path
    is_project = all((directory / name).is_file() for name in (SETTINGS_FILENAME, LABELS_FILENAME))
    return Project(directory) if is_project else None


def make_relative_path(uri: str | Path, start: Path) -> str:
    """Return a POSIX path relative to `start`, or `uri` for a URL or another drive."""
    if is_url(str(uri)) or PurePath(PurePath(uri).anchor) != PurePath(start.anchor):
        return str(uri)
    return PurePath(os.path.relpath(uri, start)).as_posix()


def resolve_path(start: Path, relative_path: str) -> str:
    return relative_path if is_url(relative_path) else os.path.abspath(start / relative_path)
