"""Routes for features, annotation regions and their geometries."""

from itertools import product
from typing import Annotated, assert_never

import numpy as np
import shapely
from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field

from mapsam_edge.project.label_store import StaleEditError
from mapsam_edge.project.project import Feature
from mapsam_edge.project.snapshot import AnnotationRegion
from mapsam_edge.web.studio.editor import MIN_LIVE_CONFIDENCE, suggest_geometries
from mapsam_edge.web.studio.routes.dependencies import JsonObject, Session, View
from mapsam_edge.web.studio.session import PredictionSource
from mapsam_edge.web.studio.sheet_index import compute_sheet_id
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import DEFAULT_LINE_WIDTH, GeometryType
from mapsam_runtime.sheets.source import Window

router = APIRouter()
SHEET_ROUTE = "/sheets/{sheet_id}/{page}"
REGION_ROUTE = SHEET_ROUTE + "/regions/{region_id}"
Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
Ring = Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=2, max_length=100_000)]


class FeatureInput(BaseModel):
    name: str
    geometry_type: GeometryType
    line_width: float = DEFAULT_LINE_WIDTH


class ProposalInput(BaseModel):
    size: Annotated[int, Field(ge=64, le=2048)]


class RegionInput(ProposalInput):
    centre: tuple[Coordinate, Coordinate]


class GeometryInput(BaseModel):
    feature: str
    rings: Annotated[list[Ring], Field(min_length=1)]  # A line, or an exterior ring and its holes
    replaced_id: int | None = None

    def to_geometry(self, view: View, geometry_type: GeometryType) -> shapely.Geometry:
        points, *holes = (view.to_stored_points(np.array(ring)) for ring in self.rings)
        match geometry_type:
            case GeometryType.LINES:
                return shapely.LineString(points)
            case GeometryType.POLYGONS:
                if (vertex_count := min(map(len, self.rings))) < 3:
                    raise InputError(f"A polygon needs at least 3 vertices; got {vertex_count}.")
                return shapely.Polygon(points, holes)
        assert_never(geometry_type)


class EditInput(BaseModel):
    add: list[GeometryInput] = []
    remove: list[tuple[str, Annotated[int, Field(ge=0, lt=2**63)]]] = []  # Feature name and fid


def _get_region(session: Session, view: View, region_id: int) -> AnnotationRegion:
    for region in session.list_regions(view):
        if region.fid == region_id:
            return region
    raise StaleEditError


Region = Annotated[AnnotationRegion, Depends(_get_region)]


@router.put("/features")
def set_feature(session: Session, body: FeatureInput) -> None:
    session.store.set_feature(Feature(body.name.strip(), body.geometry_type, body.line_width))


@router.delete("/features")
def remove_feature(session: Session, feature_name: str) -> None:
    session.store.remove_feature(feature_name)


@router.post("/proposals/prefetch")
def prefetch_candidates(session: Session, body: ProposalInput) -> None:
    session.get_sampler(body.size)


@router.post("/proposals")
def propose_region(session: Session, body: ProposalInput) -> JsonObject:
    candidate = session.propose_candidate(body.size)
    view = session.open_view(compute_sheet_id(candidate.sheet.source.uri), candidate.sheet.page)
    region_id = session.store.add_region(view.sheet, candidate.window, is_proposed=True)
    return {"sheet_id": view.sheet_id, "page": view.sheet.page, "region_id": region_id}


@router.post(f"{SHEET_ROUTE}/regions")
def add_region(session: Session, view: View, body: RegionInput) -> JsonObject:
    extent = np.minimum(body.size, view.sheet.shape[::-1])
    origin = view.to_stored_points(np.array([body.centre]))[0] - extent / 2
    left, top = origin.clip(0, view.sheet.shape[::-1] - extent).round().astype(int).tolist()
    window = Window(top, left, int(extent[1]), int(extent[0]))
    fids = [region.fid for region in session.list_regions(view) if region.window == window]
    return {"region_id": fids[0] if fids else session.store.add_region(view.sheet, window, False)}


@router.get(f"{SHEET_ROUTE}/labels")
def get_labels(session: Session, view: View) -> JsonObject:
    regions, snapshot = session.list_regions(view), session.store.read_snapshot()
    annotations: dict[tuple[str, int], JsonObject] = {}
    for region, feature in product(regions, snapshot.features):
        for label in snapshot.find_region_geometries(region, feature):
            row = {"feature": label.feature, "id": label.fid, "region_ids": []}
            row["geometry"] = view.to_display_geojson(label.geometry)
            annotations.setdefault((label.feature, label.fid), row)["region_ids"].append(region.fid)
    region_rows = [
        {
            "region_id": region.fid,
            "bounds": view.to_display_bounds(region.window),
            "is_completed": region.is_completed_for(snapshot.features),
            "can_undo": session.editor.can_undo(region),
        }
        for region in regions
    ]
    return {"regions": region_rows, "annotations": list(annotations.values())}


@router.get(f"{REGION_ROUTE}/suggestions")
def get_suggestions(
    session: Session, view: View, region: Region, source: PredictionSource
) -> list[JsonObject]:
    snapshot = session.store.read_snapshot()
    # A correction needs every geometry, as rejected suggestions are removed from the layer.
    min_confidence = MIN_LIVE_CONFIDENCE if source is PredictionSource.MODEL else 0
    return [
        {"feature": feature.name, "geometry": view.to_display_geojson(geometry)}
        for feature in snapshot.features
        if (prediction := session.get_prediction(view, feature.name, source))
        for geometry in suggest_geometries(region, feature, prediction, snapshot, min_confidence)
    ]


@router.post(f"{REGION_ROUTE}/edit")
def edit_geometries(session: Session, view: View, region: Region, body: EditInput) -> list[int]:
    additions, removals = [], [(session.get_feature(name).name, fid) for name, fid in body.remove]
    for addition in body.add:
        feature, replaced_id = session.get_feature(addition.feature), addition.replaced_id
        additions.append((feature, addition.to_geometry(view, feature.geometry_type), replaced_id))
        removals += [] if replaced_id is None else [(feature.name, replaced_id)]
    return session.editor.apply_edit(region, removals, additions)


@router.post(f"{REGION_ROUTE}/erase")
def erase_area(session: Session, view: View, region: Region, body: GeometryInput) -> None:
    polygon = body.to_geometry(view, GeometryType.POLYGONS)
    session.editor.erase_area(region, session.get_feature(body.feature), polygon)


@router.post(f"{REGION_ROUTE}/undo")
def undo_edit(session: Session, region: Region) -> None:
    session.editor.undo_edit(region)


@router.post(f"{REGION_ROUTE}/complete")
def complete_region(session: Session, view: View, region: Region) -> None:
    session.editor.complete_region(region, view)


@router.post(f"{REGION_ROUTE}/reopen")
def reopen_region(session: Session, region: Region) -> None:
    session.store.update_region(region, finished_for="")  # A stored column name


@router.delete(REGION_ROUTE)
def delete_region(session: Session, sheet_id: str, page: int, region_id: int) -> None:
    """Does not open the scan, so that the regions of a missing scan can be deleted."""
    for region in session.store.read_snapshot().regions:
        region_sheet_id = session.sheet_index.get_sheet_id(region.page.relative_path)
        if (region_sheet_id, region.page.page_number, region.fid) == (sheet_id, page, region_id):
            session.store.remove_region(region)
