"""`studio`: opens a project, and serves its API routes and static files."""

import threading
import webbrowser
from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from mapsam_edge.common.optional_dependencies import require_extra
from mapsam_edge.common.progress import MessageCallback, ignore_progress
from mapsam_edge.project.label_store import StaleEditError
from mapsam_edge.web.middleware import make_error_response
from mapsam_edge.web.server import HttpServer, create_app
from mapsam_edge.web.studio.project_loader import open_project
from mapsam_edge.web.studio.routes import labels, review, sheets, status
from mapsam_edge.web.studio.routes.dependencies import AsciiJsonResponse
from mapsam_edge.web.studio.session import StudioSession
from mapsam_runtime.errors import InputError, MapSamError
from mapsam_runtime.files import StrPath
from mapsam_runtime.locks import acquire_lock

DEFAULT_PORT = 8765


def studio(
    scans: StrPath,
    *,
    project: StrPath | None = None,
    port: int | None = None,
    host: str = "127.0.0.1",
    token: str | None = None,
    browser: bool = True,
    stop: threading.Event | None = None,
    on_ready: Callable[[str], None] = ignore_progress,
    say: MessageCallback = ignore_progress,
) -> None:
    """Serve the studio until `stop` is set.

    This function spawns child processes, so the caller needs `if __name__ == "__main__":`.

    Args:
        scans: A directory of scans, one scan or a IIIF URL; a results directory; or a project.
        project: The directory for the labels, the model and the results; by default
            `<scans>.studio` in the working directory.
        port: The port to listen on; by default 8765, or a free port if 8765 is in use.
        host: The bind address. A non-loopback address requires a token.
        token: The access token. If None, a token is generated for a non-loopback `host`.
        browser: Whether to open the studio in a web browser.
        stop: An event that shuts the server down.
        on_ready: Called with the studio's URL once the server accepts requests.
        say: Called with each log message.
    """
    leaflet_directory = _find_leaflet_directory()
    with closing(_bind_server(host, port, token)) as server:
        opened_project, sources = open_project(scans, project)
        project_directory = opened_project.directory

        def raise_locked_error() -> None:
            detail = "another studio process has locked this project; use that process's URL."
            raise InputError(detail, path=project_directory)

        with (
            acquire_lock(project_directory / ".in-use", raise_locked_error),
            closing(StudioSession(opened_project, sources)) as session,
        ):
            say(f"The project is saved in {project_directory}.")

            def start_session(url: str) -> None:
                on_ready(url)
                session.start_training()
                if browser:  # A terminal-based browser would block this thread.
                    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

            server.serve_app(_build_app(session, leaflet_directory), stop, start_session)


def _bind_server(host: str, port: int | None, token: str | None) -> HttpServer:
    try:
        return HttpServer(host, DEFAULT_PORT if port is None else port, token)
    except InputError:
        if port is not None:
            raise
    return HttpServer(host, 0, token)


def _find_leaflet_directory() -> Path:
    """django-leaflet only supplies the Leaflet and Leaflet.draw files; it is never imported."""
    with require_extra("studio", "`studio`"):
        if (spec := find_spec("leaflet")) is None or spec.origin is None:
            raise ModuleNotFoundError(name="django-leaflet")
    return Path(spec.origin).parent / "static" / "leaflet"


def _build_app(session: StudioSession, leaflet_directory: Path) -> FastAPI:
    app = create_app("mapsam-edge studio")
    app.state.session = session

    @app.exception_handler(MapSamError)
    def handle_user_error(request: Request, error: MapSamError) -> Response:
        return make_error_response(409 if isinstance(error, StaleEditError) else 400, str(error))

    for module in (sheets, labels, status, review):
        app.include_router(module.router, prefix="/api", default_response_class=AsciiJsonResponse)
    app.mount("/leaflet", StaticFiles(directory=leaflet_directory))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app
