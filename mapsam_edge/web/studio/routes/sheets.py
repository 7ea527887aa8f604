"""Routes for the sheet list, scan tiles and prediction overlays."""

from contextlib import suppress
from typing import Annotated

import numpy as np
import shapely
from fastapi import APIRouter, Path, Response

from mapsam_edge.common.qgis_styles import get_feature_colour
from mapsam_edge.web.studio.routes.dependencies import PAGE_SIZE, JsonObject, Offset, Session, View
from mapsam_edge.web.studio.session import PredictionSource
from mapsam_edge.web.studio.sheet_index import compute_sheet_id, normalise_text
from mapsam_edge.web.studio.sheet_view import get_tile_window
from mapsam_edge.web.studio.tile_cache import TILE_SHAPE, binarise_tile
from mapsam_runtime.errors import MapSamError, SheetError
from mapsam_runtime.files import hash_json
from mapsam_runtime.sheets.area_of_interest import rasterise_window
from mapsam_runtime.sheets.source import Window, format_page_name

router = APIRouter(prefix="/sheets")
ZoomLevel = Annotated[int, Path(ge=0, le=12)]
TileIndex = Annotated[int, Path(ge=-1000, le=1000)]
_POLL_TIMEOUT_SECONDS = 0.3


@router.get("")
def list_sheets(session: Session, search: str = "", offset: Offset = 0) -> JsonObject:
    sheet_index, root_length = session.sheet_index, len(str(session.project.scan_root))
    uris = [source.uri for source in sheet_index.sources]
    if query := normalise_text(search):
        uris = [uri for uri in uris if query in normalise_text(uri[root_length:])]
    rows = [
        {"sheet_id": compute_sheet_id(uri), "display_name": sheet_index.get_display_name(uri)}
        for uri in uris[offset : offset + PAGE_SIZE]
    ]
    return {"total_count": len(uris), "rows": rows}


@router.get("/{sheet_id}/{page}")
def open_sheet(session: Session, view: View, source: PredictionSource | None = None) -> JsonObject:
    """Start building the pyramids. The client polls this route until `decoded_fraction` is 1."""
    sheet, pyramids = view.sheet, [view.get_scan_pyramid()]
    results = session.get_results(view) if source is PredictionSource.RESULTS else {}
    pyramids += map(view.get_mask_pyramid, results.values())
    has_all_tiles = all(pyramid.ready_event.wait(_POLL_TIMEOUT_SECONDS) for pyramid in pyramids)
    for pyramid in pyramids:
        if pyramid.error_message:
            pyramid.is_cancelled = True  # The next request rebuilds the pyramid.
            raise SheetError(pyramid.error_message)
    decoded_fraction = min(0.99, *(pyramid.decoded_fraction for pyramid in pyramids))
    source_name = session.sheet_index.get_display_name(sheet.source.uri)
    versions = {name: result.record.finished_at.isoformat() for name, result in results.items()}
    return {
        "display_name": format_page_name(source_name, sheet.page),
        "page_count": sheet.source.page_count,
        "bounds": view.to_display_bounds(Window(0, 0, *sheet.shape)),
        "max_zoom_level": pyramids[0].max_zoom_level,
        "decoded_fraction": 1 if has_all_tiles else decoded_fraction,
        "version": hash_json(view.cache_key)[:12],
        "result_versions": versions,
    }


@router.get("/{sheet_id}/{page}/tiles/{zoom_level}/{x}/{y}")
def get_scan_tile(view: View, zoom_level: ZoomLevel, x: TileIndex, y: TileIndex) -> Response:
    row, column = view.to_stored_tile_index(x, y)
    jpeg_bytes = view.get_scan_pyramid().read_encoded_tile(zoom_level, row, column)
    headers = {"Cache-Control": "private, max-age=3600"}  # The URL contains the scan's version.
    return Response(jpeg_bytes, 200 if jpeg_bytes else 204, headers, "image/jpeg")


@router.get("/{sheet_id}/{page}/overlay/{zoom_level}/{x}/{y}")
def get_overlay_tile(
    session: Session,
    view: View,
    zoom_level: ZoomLevel,
    x: TileIndex,
    y: TileIndex,
    feature: str,
    source: PredictionSource,
) -> Response:
    feature_index = session.project.settings.features.index(session.get_feature(feature))
    (row, column), coverage = view.to_stored_tile_index(x, y), np.zeros(TILE_SHAPE, np.uint8)
    if prediction := session.get_prediction(view, feature, source):
        tile = prediction.read_probabilities(zoom_level, row, column)
        coverage = tile.copy() if zoom_level else binarise_tile(tile)
    if source is PredictionSource.RESULTS:
        if result := session.get_results(view).get(feature):
            with suppress(MapSamError):  # The mask is still displayed; `merge` reports the error.
                mask = session.line_overlay.rasterise_tile(result, view, zoom_level, row, column)
                coverage[mask] = 255
        # Inside a completed region, the user's geometries replace the prediction.
        outlines = np.array(session.list_completed_outlines(view, feature), object)
        outlines = shapely.transform(outlines, lambda points: points / 2**zoom_level)
        coverage[rasterise_window(outlines, get_tile_window(0, row, column))] = 0
    png_bytes = view.encode_overlay_png(coverage, get_feature_colour(feature_index))
    return Response(png_bytes, media_type="image/png")
