"""Routes for the results by review priority, their uncertain windows and review statuses."""

import shapely
from fastapi import APIRouter
from pydantic import BaseModel

from mapsam_edge.project.label_store import StaleEditError
from mapsam_edge.project.review import ReviewStatus, read_review, set_review_status
from mapsam_edge.reporting.path_shortener import PathShortener
from mapsam_edge.web.studio.routes.dependencies import PAGE_SIZE, JsonObject, Offset, Session, View
from mapsam_edge.web.studio.sheet_index import compute_sheet_id, normalise_text
from mapsam_edge.web.studio.sheet_view import expand_window, window_to_polygon
from mapsam_edge.web.studio.uncertain_windows import find_uncertain_windows
from mapsam_runtime.files import translate_write_errors
from mapsam_runtime.results.mask_statistics import CROP_SIZE
from mapsam_runtime.sheets.source import Window

router = APIRouter()
_MIN_UNLABELLED_FRACTION = 0.4  # A window with a smaller unlabelled area counts as labelled.


class ReviewInput(BaseModel):
    feature: str
    review_status: ReviewStatus | None


@router.get("/review")
def list_results(
    session: Session, search: str = "", offset: Offset = 0, refresh: bool = False
) -> JsonObject:
    if refresh:
        session.refresh_results()
    results_directory = session.project.results_directory
    status, review = session.sheet_index.get_results_status(), read_review(results_directory)
    results, shortener = status.completed, PathShortener(results_directory, status)
    messages = list(dict.fromkeys(result.message for result in status.failed + status.waiting))
    if query := normalise_text(search):
        results = [result for result in results if query in normalise_text(result.display_name)]
        messages = [message for message in messages if query in normalise_text(message)]
    short_messages = [shortener.shorten_paths(message) for message in messages[:PAGE_SIZE]]
    return {
        "total_count": len(results),
        "reviewed_count": sum(review.get_status(result) is not None for result in results),
        "incomplete": {"total_count": len(messages), "messages": short_messages},
        "rows": [
            {
                "sheet_id": compute_sheet_id(result.record.input.path),
                "page": result.record.input.page,
                "display_name": result.display_name,
                "feature": result.files.name.feature,
                "message": result.message,
                "review_status": review.get_status(result),
            }
            for result in results[offset : offset + PAGE_SIZE]
        ],
    }


@router.get("/sheets/{sheet_id}/{page}/uncertain-windows")
def list_uncertain_windows(session: Session, view: View, feature: str) -> list[JsonObject]:
    """The windows in the record, which the report also shows, come first."""
    if (result := session.get_results(view).get(feature)) is None:
        return []
    origins, pyramid = result.record.review.uncertain_windows, view.get_mask_pyramid(result)
    windows = [Window(origin.y, origin.x, CROP_SIZE, CROP_SIZE) for origin in origins]
    windows += [window for window in find_uncertain_windows(pyramid) if window not in windows]
    labelled_geometry, rows = shapely.union_all(session.list_completed_outlines(view, feature)), []
    for window in windows:
        window = expand_window(window, 0, view.sheet.shape)
        polygon = window_to_polygon(window)
        is_labelled = (polygon - labelled_geometry).area < _MIN_UNLABELLED_FRACTION * polygon.area
        rows.append({"bounds": view.to_display_bounds(window), "is_labelled": is_labelled})
    return rows


@router.put("/sheets/{sheet_id}/{page}/review-status")
def update_review_status(session: Session, sheet_id: str, page: int, body: ReviewInput) -> None:
    if (result := session.sheet_index.get_results(sheet_id, page).get(body.feature)) is None:
        raise StaleEditError
    with translate_write_errors(session.project.results_directory):
        set_review_status(session.project.results_directory, result, body.review_status)
