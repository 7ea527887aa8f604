"""A snapshot of a project's labels, transformed from map coordinates to sheet pixels."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Self

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from mapsam_edge.project.geopackage import GeoPackage, Row
from mapsam_edge.project.project import LABELS_FILENAME, Feature
from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.model import GeometryType
from mapsam_runtime.sheets.source import Window

SHEETS_TABLE, REGIONS_LAYER = "sheets", "squares"  # Stored table names
_MAX_SEGMENT_PIXELS = 16  # Edges are densified to this spacing before a nonlinear transform.


@dataclass(frozen=True, eq=False)
class LabelledPage:
    """A sheet that has labels, with its georeferencing at the time the labels were saved."""

    name: str
    relative_path: str  # Relative to `Project.scan_root`
    page_number: int
    shape: tuple[int, int]
    georeferencing: Georeferencing
    layer_suffix: str  # Appended to layer names, since each CRS has separate layers

    @classmethod
    def from_row(cls, row: Row) -> Self:
        metadata = json.loads(row["description"])
        georeferencing = Georeferencing(
            metadata["crs"] and CRS.from_wkt(metadata["crs"]),
            metadata["transform"] and Affine(*metadata["transform"]),
            metadata["points"] and np.array(metadata["points"]),
            metadata["method"],
        )
        shape, suffix = (metadata["height"], metadata["width"]), metadata["suffix"]
        return cls(row["sheet"], metadata["file"], metadata["page"], shape, georeferencing, suffix)

    def to_row(self) -> Row:
        transform, points = self.georeferencing.transform, self.georeferencing.control_points
        metadata = {"file": self.relative_path, "page": self.page_number, "crs": self.crs}
        metadata |= {"suffix": self.layer_suffix, "height": self.shape[0], "width": self.shape[1]}
        metadata["transform"] = transform and transform[:6]
        metadata["points"] = None if points is None else points.tolist()
        metadata["method"] = self.georeferencing.method
        return {"sheet": self.name, "description": json.dumps(metadata)}

    @property
    def crs(self) -> str | None:
        return self.georeferencing.crs.to_wkt() if self.georeferencing.crs else None

    def to_map(self, geometry: shapely.Geometry) -> shapely.Geometry:
        if self.georeferencing.is_nonlinear:
            geometry = shapely.segmentize(geometry, _MAX_SEGMENT_PIXELS)
        return shapely.transform(geometry, self.georeferencing.to_map)

    def to_pixels(self, geometry: shapely.Geometry) -> shapely.Geometry:
        to_pixels = self.georeferencing.to_pixels
        geometry = shapely.transform(geometry, lambda points: to_pixels(points).round(3))
        return geometry.simplify(0.05) if self.georeferencing.is_nonlinear else geometry


@dataclass(frozen=True)
class AnnotationRegion:
    page: LabelledPage
    fid: int
    outline: shapely.Geometry
    completed_features: tuple[str, ...]  # The region is training data only for these features.
    is_validation: bool  # Held out to score the incremental model
    is_user_selected: bool  # False if active learning proposed the region
    perceptual_hash: str | None  # Detects a different scan under the same file name.

    def is_completed_for(self, features: Sequence[Feature]) -> bool:
        feature_names = {feature.name for feature in features}
        return bool(features) and feature_names.issubset(self.completed_features)

    @property
    def window(self) -> Window:
        corners = np.round(self.outline.bounds).reshape(2, 2).clip(0, self.page.shape[::-1])
        left, top, right, bottom = corners.astype(int).ravel().tolist()
        return Window(top, left, bottom - top, right - left)


@dataclass(frozen=True)
class LabelGeometry:
    feature: str
    fid: int
    geometry: shapely.Geometry


@dataclass
class LabelSnapshot:
    features: tuple[Feature, ...]
    pages: dict[str, LabelledPage]
    regions: list[AnnotationRegion] = field(default_factory=list)
    geometries: dict[str, list[LabelGeometry]] = field(default_factory=dict)  # By page name
    errors: list[str] = field(default_factory=list)  # Caused by edits in a GIS
    missing_layer_errors: list[str] = field(default_factory=list)  # The `errors` that block edits

    def find_page(self, relative_path: str, page_number: int) -> LabelledPage | None:
        for page in self.pages.values():
            if (page.relative_path, page.page_number) == (relative_path, page_number):
                return page
        return None

    def find_region_geometries(
        self, region: AnnotationRegion, feature: Feature
    ) -> list[LabelGeometry]:
        """Return the geometries of `feature` that intersect `region`, including `line_width`."""
        buffer_distances = {GeometryType.LINES: feature.line_width / 2, GeometryType.POLYGONS: 0}
        return [
            label
            for label in self.geometries.get(region.page.name, [])
            if label.feature == feature.name
            and label.geometry.dwithin(region.outline, buffer_distances[feature.geometry_type])
        ]


type _Outlines = list[tuple[AnnotationRegion, shapely.Geometry]]  # In map coordinates


def load_snapshot(package: GeoPackage, features: tuple[Feature, ...]) -> LabelSnapshot:
    all_pages = [LabelledPage.from_row(row) for row in package.read_rows(SHEETS_TABLE)]
    snapshot = LabelSnapshot(features, {page.name: page for page in all_pages})
    for suffix in sorted({page.layer_suffix for page in snapshot.pages.values()}):
        pages = [page for page in snapshot.pages.values() if page.layer_suffix == suffix]
        outlines = _load_regions(package.read_rows(REGIONS_LAYER + suffix), pages, snapshot)
        for feature in features:
            if (layer := feature.name + suffix) in package.modification_times:
                _load_geometries(package.read_rows(layer), feature.name, pages, outlines, snapshot)
            elif any(feature.name in region.completed_features for region, _ in outlines):
                message = f"{LABELS_FILENAME}: the layer {layer} is missing; restore it."
                snapshot.missing_layer_errors.append(message)
    snapshot.errors += snapshot.missing_layer_errors
    return snapshot


def _load_regions(rows: list[Row], pages: list[LabelledPage], snapshot: LabelSnapshot) -> _Outlines:
    map_outlines = []
    for row in rows:
        map_outline = shapely.make_valid(row["geom"])
        candidates = [page for page in pages if row["sheet"] in (page.name, None, "")]
        page_outlines = [
            (page, outline)
            for page in candidates
            if (outline := page.to_pixels(map_outline))
            and outline.intersection(shapely.box(0, 0, *page.shape[::-1])).area >= 4
        ]
        if len(page_outlines) != 1:
            snapshot.errors.append(_format_sheet_error(REGIONS_LAYER + pages[0].layer_suffix, row))
            continue
        # "finished_for", "held_back", "proposed" and "look" are stored column names.
        feature_names = tuple(filter(None, map(str.strip, (row["finished_for"] or "").split(","))))
        if unknown_features := set(feature_names) - {feature.name for feature in snapshot.features}:
            snapshot.errors.append(
                f"{LABELS_FILENAME}: annotation region {row['fid']} has {min(unknown_features)!r} "
                "in `finished_for`, which is not a feature of this project; correct the value."
            )
        (page, outline), flags = page_outlines[0], (bool(row["held_back"]), not row["proposed"])
        region = AnnotationRegion(page, row["fid"], outline, feature_names, *flags, row["look"])
        snapshot.regions.append(region)
        map_outlines.append((region, map_outline))
    return map_outlines


def _load_geometries(
    rows: list[Row],
    feature: str,
    pages: list[LabelledPage],
    outlines: _Outlines,
    snapshot: LabelSnapshot,
) -> None:
    page_by_name = {page.name: page for page in pages}
    for row in (row for row in rows if not row["geom"].is_empty):
        row_pages = [page_by_name[row["sheet"]]] if row["sheet"] in page_by_name else None
        if not row["sheet"]:
            row_pages = _find_pages(shapely.make_valid(row["geom"]), outlines)
        if row_pages is None:
            snapshot.errors.append(_format_sheet_error(feature + pages[0].layer_suffix, row))
        for page in row_pages or []:
            label = LabelGeometry(feature, row["fid"], page.to_pixels(row["geom"]))
            snapshot.geometries.setdefault(page.name, []).append(label)


def _find_pages(geometry: shapely.Geometry, outlines: _Outlines) -> list[LabelledPage] | None:
    """Return None if regions of two sheets, such as two editions, overlap at `geometry`."""
    pairs = [(region.page, outline) for region, outline in outlines if outline.intersects(geometry)]
    for (page_a, outline_a), (page_b, outline_b) in combinations(pairs, 2):
        if page_a is not page_b and (geometry & outline_a & outline_b).length:
            return None
    return list(dict.fromkeys(page for page, _ in pairs))


def _format_sheet_error(layer: str, row: Row) -> str:
    return (
        f"{LABELS_FILENAME}: row {row['fid']} of the layer {layer} does not match exactly one "
        f"sheet; set the field `sheet` to a name from the table {SHEETS_TABLE}."
    )
