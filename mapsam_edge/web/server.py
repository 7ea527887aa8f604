"""Creates a FastAPI application, and serves it with uvicorn until a stop event is set."""

import logging
import mimetypes
import re
import secrets
import socket
import threading
from collections.abc import Callable
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.types import ASGIApp

from mapsam_edge.web.middleware import AccessControlMiddleware, is_loopback, make_error_response
from mapsam_runtime.errors import InputError, describe_cause, to_user_error

_SHUTDOWN_TIMEOUT_SECONDS = 3
# Longer than clients' idle timeouts: a request sent while the server closes the socket is lost.
_KEEP_ALIVE_TIMEOUT_SECONDS = 600


def create_app(title: str, description: str = "") -> FastAPI:
    """A `description` enables /openapi.json. The docs pages are disabled, as they need a CDN."""
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may misreport .js.
    app = FastAPI(
        title=title,
        description=description,
        version=version("mapsam-edge"),
        openapi_url="/openapi.json" if description else None,
        docs_url=None,
        redoc_url=None,
    )

    @app.exception_handler(Exception)
    def handle_unexpected_error(request: Request, error: Exception) -> Response:
        logging.getLogger("mapsam_edge").debug("A request failed", exc_info=error)
        return make_error_response(500, str(to_user_error(error)))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        field_error = error.errors()[0]
        return make_error_response(400, f"{field_error['loc'][-1]}: {field_error['msg']}.")

    return app


class HttpServer:
    """Binds `port` on construction, so that a port in use is reported before any slow set-up."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        if token is not None and not re.fullmatch(r"[\w.~-]{12,200}", token, re.ASCII):
            requirement = "12 to 200 characters from A-Z, a-z, 0-9 and '_.~-'"
            raise InputError(f"--token must be {requirement}; got {len(token)} characters.")
        self._host = host
        self._token = token or (None if is_loopback(host) else secrets.token_urlsafe(24))
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=address_family)
        except (OSError, OverflowError) as error:
            message = f"Cannot listen on {host}, port {port} ({describe_cause(error)})"
            raise InputError(f"{message}; pass a different --port.") from error
        # Nagle's algorithm would delay each response body by 40 ms after its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def url(self) -> str:
        """The base URL, with the token (if any) in its query string."""
        host = socket.gethostname() if self._host in ("0.0.0.0", "::", "") else self._host
        host = f"[{host}]" if ":" in host else host
        query = f"?token={self._token}" if self._token else ""
        return f"http://{host}:{self._socket.getsockname()[1]}/{query}"

    def close(self) -> None:
        self._socket.close()

    def serve_app(
        self, app: ASGIApp, stop_event: threading.Event | None, on_ready: Callable[[str], None]
    ) -> None:
        config = uvicorn.Config(
            AccessControlMiddleware(app, self._host, self._token),
            log_config=None,
            log_level="critical",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        server, stop_event = uvicorn.Server(config), stop_event or threading.Event()
        # Outside the main thread, uvicorn does not replace the caller's signal handlers.
        thread = threading.Thread(target=server.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            on_ready(self.url)
            while thread.is_alive() and not stop_event.wait(0.2):
                pass  # On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
        finally:
            server.should_exit = True
            thread.join()
