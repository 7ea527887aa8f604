"""Reading and editing of a project's labels. The interface uses sheet pixel coordinates."""

import dataclasses
import threading
from collections.abc import Sequence
from itertools import count

import shapely
from msgspec.structs import replace

from mapsam_edge.common.qgis_styles import OUTLINE_SYMBOL, build_feature_symbol
from mapsam_edge.project.geopackage import GeoPackage, Row, add_table, open_geopackage
from mapsam_edge.project.project import Feature, Project, make_relative_path
from mapsam_edge.project.snapshot import (
    REGIONS_LAYER,
    SHEETS_TABLE,
    AnnotationRegion,
    LabelledPage,
    LabelSnapshot,
    load_snapshot,
)
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import atomic_write, hash_json
from mapsam_runtime.model import GeometryType, validate_feature_names
from mapsam_runtime.results.edits import is_nonempty_file
from mapsam_runtime.results.naming import to_valid_utf8
from mapsam_runtime.sheets.source import Sheet, Window, format_page_name
from mapsam_runtime.vectors.layer_file import write_via_local_file

# The field and layer names are stored keys; `AnnotationRegion` has their Python names.
_REGION_FIELDS: dict[str, type] = {"sheet": object, "finished_for": object}
_REGION_FIELDS |= {"held_back": bool, "proposed": bool, "look": object}
_RESERVED_LAYERS = SHEETS_TABLE, REGIONS_LAYER, "layer_styles", "sheet outlines", "loose ends"
_RESERVED_NAMES = *_RESERVED_LAYERS, "background", "void", "ignore"
_RESERVED_PREFIXES = "gpkg", "sqlite_", "rtree_", "_"
_OGR_GEOMETRY_TYPES = {GeometryType.LINES: "LineString", GeometryType.POLYGONS: "Polygon"}


class StaleEditError(InputError):
    def __init__(self) -> None:
        super().__init__("The labels were edited in another window; the saved version is shown.")


@dataclasses.dataclass(frozen=True)
class LabelEdit:
    """(layer, row) pairs. Rows are complete, so that undo also restores user-defined fields."""

    removed: list[tuple[str, Row]]
    added: list[tuple[str, Row]]


def create_label_store(project: Project) -> None:
    with atomic_write(project.labels_path) as path, write_via_local_file(path) as local_path:
        add_table(local_path, SHEETS_TABLE, {"sheet": object, "description": object})


class LabelStore:
    """Thread-safe. Every edit is committed to disk before its method returns."""

    def __init__(self, project: Project) -> None:
        self._project, self._path, self._lock = project, project.labels_path, threading.RLock()
        self._cache: tuple[str, LabelSnapshot] | None = None

    @property
    def revision(self) -> str:
        """A hash that changes when any program modifies the labels or the features."""
        with open_geopackage(self._path) as package:
            table_times = package.modification_times
            paths = self._path, self._path.with_name(f"{self._path.name}-wal")
            file_times = [path.stat().st_mtime_ns for path in paths if is_nonempty_file(path)]
        return hash_json([table_times, file_times, repr(self._project.settings.features)])[:16]

    def read_snapshot(self) -> LabelSnapshot:
        with self._lock:
            revision = self.revision
            if self._cache is None or self._cache[0] != revision:
                with open_geopackage(self._path) as package:
                    self._cache = revision, load_snapshot(package, self._project.settings.features)
            return self._cache[1]

    def set_feature(self, feature: Feature) -> None:
        """Add `feature`, or update `line_width` if `feature.name` already exists."""
        with self._lock:
            settings = self._project.settings
            features = {entry.name: entry for entry in settings.features}
            if features.get(feature.name, feature).geometry_type != feature.geometry_type:
                raise InputError(f"The feature {feature.name} already exists; choose another name.")
            features[feature.name] = feature
            _validate_feature(feature)
            validate_feature_names(tuple(features), option=None)
            self._project.save_settings(replace(settings, features=tuple(features.values())))

    def remove_feature(self, feature_name: str) -> None:
        with self._lock:
            snapshot, settings = self.read_snapshot(), self._project.settings
            layers = [name for name in self._list_layers() if name.split(" (")[0] == feature_name]
            with open_geopackage(self._path) as package:
                if any(package.read_rows(layer) for layer in layers):
                    raise InputError(f"The feature {feature_name} has labels; delete them first.")
            for region in snapshot.regions:
                if feature_name in (completed_names := region.completed_features):
                    other_names = (name for name in completed_names if name != feature_name)
                    self.update_region(region, finished_for=", ".join(other_names))
            features = tuple(entry for entry in settings.features if entry.name != feature_name)
            self._project.save_settings(replace(settings, features=features))
            with open_geopackage(self._path, writable=True) as package:
                for layer in layers:
                    package.drop_table(layer)

    def sync_page(self, sheet: Sheet) -> LabelledPage | None:
        """Return the page of `sheet`, if any. Migrate its labels if its georeferencing changed."""
        with self._lock:
            snapshot, root = self.read_snapshot(), self._project.scan_root
            page = snapshot.find_page(make_relative_path(sheet.source.uri, root), sheet.page)
            if page is None or page.shape != sheet.shape or snapshot.errors:
                return page
            if page.georeferencing.sha256 != sheet.georeferencing.sha256:
                return self._migrate_page(page, self._build_page(sheet, snapshot), snapshot)
            return page

    def add_region(self, sheet: Sheet, window: Window, is_proposed: bool) -> int:
        with self._lock:
            existing_page = self.sync_page(sheet)
            if existing_page and existing_page.shape != sheet.shape:
                self._archive_page(existing_page)
                existing_page = None
            page = existing_page or self._build_page(sheet, self.read_snapshot())
            self._ensure_layers(page)
            top, left, height, width = window
            outline = page.to_map(shapely.box(left, top, left + width, top + height))
            row = {"geom": outline, "sheet": page.name, "proposed": is_proposed}
            with open_geopackage(self._path, writable=True) as package:
                if not existing_page:
                    package.insert_row(SHEETS_TABLE, page.to_row())
                return int(package.insert_row(REGIONS_LAYER + page.layer_suffix, row)["fid"])

    def update_region(self, region: AnnotationRegion, **columns: object) -> None:
        with self._lock:
            self._ensure_layers(region.page)
            with open_geopackage(self._path, writable=True) as package:
                layer = REGIONS_LAYER + region.page.layer_suffix
                package.insert_row(layer, _pop_row(package, layer, region.fid) | columns)

    def remove_region(self, region: AnnotationRegion) -> None:
        """Delete `region` but keep its geometries, which a new overlapping region reuses."""
        with self._lock, open_geopackage(self._path, writable=True) as package:
            package.delete_row(REGIONS_LAYER + region.page.layer_suffix, region.fid)

    def apply_edit(
        self,
        page: LabelledPage,
        removals: Sequence[tuple[str, int]],
        additions: Sequence[tuple[str, shapely.Geometry, int | None]],
    ) -> LabelEdit:
        """`removals` has (feature, fid); `additions` has (feature, geometry, replaced fid)."""
        with self._lock:
            self._ensure_layers(page)
            suffix, added_rows = page.layer_suffix, []
            with open_geopackage(self._path, writable=True) as package:
                old_rows = {key: _pop_row(package, key[0] + suffix, key[1]) for key in removals}
                for feature, geometry, replaced_fid in additions:
                    row = {"sheet": page.name} | old_rows.get((feature, replaced_fid or 0), {})
                    row |= {"fid": None, "geom": page.to_map(geometry)}
                    added_rows.append((feature + suffix, package.insert_row(feature + suffix, row)))
            removed_rows = [(feature + suffix, row) for (feature, _), row in old_rows.items()]
            return LabelEdit(removed_rows, added_rows)

    def undo_edit(self, edit: LabelEdit) -> None:
        with self._lock, open_geopackage(self._path, writable=True) as package:
            for layer, row in edit.added:
                if not _pop_row(package, layer, row["fid"])["geom"].equals_exact(row["geom"], 0):
                    raise StaleEditError
            for layer, row in edit.removed:
                package.insert_row(layer, row)

    def _list_layers(self) -> list[str]:
        with open_geopackage(self._path) as package:
            return list(package.modification_times)

    def _build_page(self, sheet: Sheet, snapshot: LabelSnapshot) -> LabelledPage:
        georeferencing, layers = sheet.georeferencing, self._list_layers()
        georeferencing.validate_transform(str(sheet), sheet.shape)
        suffixes = ("" if number == 1 else f" ({number})" for number in count(1))
        suffix = next(suffix for suffix in suffixes if REGIONS_LAYER + suffix not in layers)
        scan_path = make_relative_path(sheet.source.uri, self._project.scan_root)
        page_name = format_page_name(to_valid_utf8(scan_path), sheet.page)
        new_page = LabelledPage(page_name, scan_path, sheet.page, sheet.shape, georeferencing, "")
        crs_key = new_page.crs, georeferencing.is_georeferenced
        for page in snapshot.pages.values():
            if (page.crs, page.georeferencing.is_georeferenced) == crs_key:
                suffix = page.layer_suffix
        return dataclasses.replace(new_page, layer_suffix=suffix)

    def _archive_page(self, page: LabelledPage) -> None:
        """Store the geometries of `page` under a new name, after its scan changed in size."""
        snapshot = self.read_snapshot()
        if any(region.page.name == page.name for region in snapshot.regions):
            detail = "the scan differs from the labelled scan; discard its annotation regions."
            raise InputError(detail, path=page.name)
        archive_name = f"{page.name}, earlier scan {len(snapshot.pages)}"  # Stored format
        archived_page = dataclasses.replace(page, name=archive_name, relative_path="")
        self._migrate_page(snapshot.pages[page.name], archived_page, snapshot)

    def _ensure_layers(self, page: LabelledPage) -> None:
        # Recreating a missing layer empty would turn its completed regions into background.
        if errors := self.read_snapshot().missing_layer_errors:
            raise InputError(errors[0])
        layers = {layer.casefold() for layer in self._list_layers()}
        if (layer := REGIONS_LAYER + page.layer_suffix) not in layers:
            add_table(self._path, layer, _REGION_FIELDS, "Polygon", page.crs, OUTLINE_SYMBOL)
        for index, feature in enumerate(self._project.settings.features):
            if (layer := feature.name + page.layer_suffix).casefold() not in layers:
                ogr_type = _OGR_GEOMETRY_TYPES[feature.geometry_type]
                symbol = build_feature_symbol(feature.geometry_type, index)
                add_table(self._path, layer, {"sheet": object}, ogr_type, page.crs, symbol)

    def _migrate_page(
        self, old_page: LabelledPage, new_page: LabelledPage, snapshot: LabelSnapshot
    ) -> LabelledPage:
        self._ensure_layers(new_page)
        old_name, old_suffix = old_page.name, old_page.layer_suffix
        regions = [region for region in snapshot.regions if region.page.name == old_name]
        labels = snapshot.geometries.get(old_name, [])
        entries = [(REGIONS_LAYER, region.fid, region.outline) for region in regions]
        entries += [(label.feature, label.fid, label.geometry) for label in labels]
        # A geometry digitised in a GIS may span several sheets; each other sheet keeps a copy.
        other_sheets: dict[tuple[str, int], list[str]] = {}
        for page_name, page_labels in snapshot.geometries.items():
            if page_name != old_name and snapshot.pages[page_name].layer_suffix == old_suffix:
                for label in page_labels:
                    other_sheets.setdefault((label.feature, label.fid), []).append(page_name)
        with open_geopackage(self._path, writable=True) as package:
            for layer, fid, geometry in entries:
                row = _pop_row(package, layer + old_suffix, fid)
                for page_name in other_sheets.get((layer, fid), []):
                    package.insert_row(layer + old_suffix, row | {"fid": None, "sheet": page_name})
                row |= {"fid": None, "geom": new_page.to_map(geometry), "sheet": new_page.name}
                package.add_missing_columns(layer + new_page.layer_suffix, layer + old_suffix)
                package.insert_row(layer + new_page.layer_suffix, row)
            (row,) = (row for row in package.read_rows(SHEETS_TABLE) if row["sheet"] == old_name)
            package.delete_row(SHEETS_TABLE, row["fid"])
            package.insert_row(SHEETS_TABLE, new_page.to_row())
        return new_page


def _pop_row(package: GeoPackage, layer: str, fid: int) -> Row:
    if (row := package.delete_row(layer, fid)) is None:
        raise StaleEditError
    return row


def _validate_feature(feature: Feature) -> None:
    layer = feature.name.casefold()
    if not layer.strip() or layer in _RESERVED_NAMES or layer.startswith(_RESERVED_PREFIXES):
        raise InputError(f"The feature name {feature.name!r} is empty or reserved; choose another.")
    if not 1 <= feature.line_width <= 200:
        raise InputError(f"The line width must be 1 to 200 pixels; got {feature.line_width:g}.")
