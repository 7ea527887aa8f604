"""FastAPI dependencies and helpers that the routes share."""

import json
from typing import Annotated, Any

from fastapi import Depends, Query, Request
from fastapi.responses import JSONResponse

from mapsam_edge.web.studio.session import StudioSession
from mapsam_edge.web.studio.sheet_view import SheetView

PAGE_SIZE = 100  # Rows per response of a paginated list
JsonObject = dict[str, Any]
Offset = Annotated[int, Query(ge=0)]


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # A file name may not be valid Unicode.


async def _get_session(request: Request) -> StudioSession:
    session: StudioSession = request.app.state.session
    return session


Session = Annotated[StudioSession, Depends(_get_session)]


def _open_view(session: Session, sheet_id: str, page: int) -> SheetView:
    return session.open_view(sheet_id, page)


View = Annotated[SheetView, Depends(_open_view)]
