"""Opens or creates the project for the scans, results or project path that the user passed."""

import os
from pathlib import Path

from msgspec.structs import replace

from mapsam_edge.inputs.discovery import find_sheets
from mapsam_edge.project.label_store import create_label_store
from mapsam_edge.project.project import (
    LABELS_FILENAME,
    SETTINGS_FILENAME,
    Feature,
    Project,
    ProjectSettings,
    find_project,
    make_relative_path,
    resolve_path,
)
from mapsam_edge.project.review import REVIEW_FILENAME, read_review, set_review_project
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath, ensure_writable_directory, translate_write_errors
from mapsam_runtime.model import DEFAULT_LINE_WIDTH, GeometryType, sanitise_feature_name
from mapsam_runtime.results.record import infer_geometry_type
from mapsam_runtime.results.result_index import list_record_names
from mapsam_runtime.results.status import CompletedResult, read_results_status
from mapsam_runtime.sheets.source import Source, is_url


def open_project(
    path: StrPath, project_path: StrPath | None
) -> tuple[Project, list[Source] | None]:
    """Return the project and its sources (None for a review). `project_path` is --project."""
    uri = str(path) if is_url(str(path)) else os.path.abspath(path)
    if project := find_project(Path(uri)):
        if project_path is not None and Project(Path(project_path)).directory != project.directory:
            raise InputError("the path is a project directory; omit --project.", path=path)
    elif _is_results_directory(uri):
        project = _open_results_project(Path(uri), project_path)
    else:
        sources = [sheet.source for sheet in find_sheets(uri)]
        return _open_scans_project(uri, project_path), sources
    if project.settings.is_review:
        return project, None
    return project, [sheet.source for sheet in find_sheets(project.scans_uri)]


def _open_scans_project(uri: str, project_path: StrPath | None) -> Project:
    project = Project(Path(project_path or _get_default_directory(uri)))
    if project.directory.is_relative_to(uri):
        raise InputError(f"--project must be outside the scan directory; got {project.directory}.")
    relative_path = make_relative_path(uri, project.directory)
    if not (project.directory / SETTINGS_FILENAME).exists():
        _create_project(project, ProjectSettings(relative_path))
    elif project.settings.is_review:
        raise _make_conflict_error(project)
    elif os.path.normcase(project.scans_uri) != os.path.normcase(uri):
        if is_url(project.scans_uri) or os.path.exists(project.scans_uri):
            raise _make_conflict_error(project)
        project.save_settings(replace(project.settings, scans=relative_path))  # The scans moved.
    return project


def _is_results_directory(uri: str) -> bool:
    """A directory that contains both scans and results counts as a scan directory."""
    if is_url(uri) or not any(list_record_names(Path(uri))):
        return False
    try:
        return not find_sheets(uri, lambda uri, reason: None)
    except InputError:
        return True


def _get_default_directory(uri: str) -> Path:
    parent_directory = Path(uri).parent if Path.cwd().is_relative_to(uri) else Path.cwd()
    return parent_directory / f"{sanitise_feature_name(Path(uri).stem)}.studio"


def _open_results_project(results_path: Path, project_path: StrPath | None) -> Project:
    stored_path = read_review(results_path).project  # Relative to `results_path`
    if stored_path is not None:
        linked_path = resolve_path(results_path, stored_path)
        if project := find_project(Path(linked_path)):
            if project_path is None or Project(Path(project_path)).directory == project.directory:
                return project
            raise InputError(f"the project is {linked_path}; omit --project.", path=results_path)
        moved_project = None if project_path is None else find_project(Path(project_path))
        if moved_project is None or _has_other_results(moved_project, results_path):
            detail = f"the linked project {linked_path} is missing; pass its new path as --project."
            raise InputError(detail, path=results_path)
    project = Project(Path(project_path or _get_default_directory(str(results_path))))
    relative_path = make_relative_path(results_path, project.directory)
    if not (project.directory / SETTINGS_FILENAME).exists():
        scans_path = make_relative_path(_find_scan_root(results_path), project.directory)
        _create_project(project, ProjectSettings(scans_path, relative_path, is_review=True))
    elif stored_path is None and project.results_directory != results_path:
        raise _make_conflict_error(project)
    project.save_settings(replace(project.settings, results=relative_path))
    return project


def _has_other_results(project: Project, results_path: Path) -> bool:
    review_path = project.results_directory / REVIEW_FILENAME
    return project.results_directory != results_path and review_path.exists()


def link_results(project: Project) -> None:
    """Record the project's path in its results directory, so that `merge` finds corrections."""
    relative_path = make_relative_path(project.directory, project.results_directory)
    if read_review(project.results_directory).project != relative_path:
        with translate_write_errors(project.results_directory):
            set_review_project(project.results_directory, relative_path)


def infer_feature(result: CompletedResult) -> Feature:
    """Without a recorded geometry type, use polygons, which can outline any feature."""
    geometry_type = infer_geometry_type([result.record]) or GeometryType.POLYGONS
    stats, line_width = result.record.geometry_stats, DEFAULT_LINE_WIDTH
    if stats and stats.geometry_type is GeometryType.LINES:
        line_width = round(stats.width)
    return Feature(result.files.name.feature, geometry_type, line_width)


def _find_scan_root(results_path: Path) -> str | Path:
    """Return the common directory of the local scans that are on the first scan's drive."""
    uris = [result.record.input.path for result in read_results_status(results_path).completed]
    local_paths = [Path(uri) for uri in uris if not is_url(uri)]
    scan_directories = [path.parent for path in local_paths if path.anchor == local_paths[0].anchor]
    return os.path.commonpath(scan_directories) if scan_directories else results_path


def _create_project(project: Project, settings: ProjectSettings) -> None:
    ensure_writable_directory(project.directory)
    filenames = set(os.listdir(project.directory)) - {LABELS_FILENAME}
    if any(not filename.startswith(".") for filename in filenames):
        raise InputError(f"--project must be a new or empty directory; got {project.directory}.")
    if not project.labels_path.exists():
        create_label_store(project)
    project.save_settings(settings)


def _make_conflict_error(project: Project) -> InputError:
    uri = project.results_directory if project.settings.is_review else project.scans_uri
    return InputError(f"{project.directory} is the project for {uri}; use another --project.")
