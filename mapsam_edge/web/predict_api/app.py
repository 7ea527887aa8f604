"""`serve`: the routes `POST /predict` and `GET /model`."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from pydantic import create_model
from starlette.requests import ClientDisconnect

from mapsam_edge.common.progress import ignore_progress
from mapsam_edge.inference.segmenter import Engine, Segmenter, load_segmenter
from mapsam_edge.web.middleware import make_error_response
from mapsam_edge.web.predict_api.prediction import MAX_MEGAPIXELS, predict_png
from mapsam_edge.web.server import HttpServer, create_app
from mapsam_runtime.errors import InputError, SheetError, TooLargeError
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.options import SheetOptions

MAX_BODY_BYTES = 64 << 20
MAX_PENDING_REQUESTS = 32  # Uploading, queued or running
BODY_TIMEOUT_SECONDS = 60
_QUERY_PARAMETERS = {"feature", "ppi", "scale", "white_level"}
_WORKER_COUNT = 2  # One thread decodes while the other runs the network.
# The schema name in /openapi.json is public: generated clients use "Refusal".
ErrorResponse = create_model("Refusal", detail=str)


@dataclass(frozen=True)
class Limits:  # The class and field names are public, in /openapi.json.
    bytes: int
    megapixels: int
    requests: int


@dataclass(frozen=True)
class ModelDescription:
    features: list[str]
    sha256: str
    ppi: float | None
    tile_size: int
    backend: str
    precision: str
    limits: Limits


_BINARY = {"schema": {"type": "string", "format": "binary"}}
_REQUEST_BODY = {"required": True, "content": {"application/octet-stream": _BINARY}}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "Greyscale; foreground is above 127.", "content": {"image/png": _BINARY}},
    "4XX": {"description": "400: invalid input. 413: too large.", "model": ErrorResponse},
    503: {"description": "Too many requests are pending; retry.", "model": ErrorResponse},
}


def serve(
    engine: Engine,
    *,
    port: int = 8080,
    host: str = "127.0.0.1",
    token: str | None = None,
    stop: threading.Event | None = None,
    on_ready: Callable[[str], None] = ignore_progress,
) -> None:
    """Serve `POST /predict` and `GET /model` until `stop` is set.

    Args:
        engine: The path of a bundle, or a loaded `Segmenter`.
        port: The port to listen on; 0 selects a free port.
        host: The bind address. A non-loopback address requires a token.
        token: The access token. If None, a token is generated for a non-loopback `host`.
        stop: An event that shuts the server down.
        on_ready: Called with the base URL once the server accepts requests.
    """
    with (
        closing(HttpServer(host, port, token)) as server,
        configure_gdal(),  # Otherwise each request would set and reset the process-wide options.
        ThreadPoolExecutor(_WORKER_COUNT) as executor,
    ):
        server.serve_app(_build_app(load_segmenter(engine), executor), stop, on_ready)


def _build_app(segmenter: Segmenter, executor: ThreadPoolExecutor) -> FastAPI:
    app = create_app("mapsam-edge", "Segments map features in one image per request.")
    pending_request_count = 0

    @app.get("/", include_in_schema=False)
    @app.get("/model", operation_id="model", summary="The model's features and the request limits")
    async def describe_model() -> ModelDescription:
        return ModelDescription(
            segmenter.features,
            segmenter.sha256,
            segmenter.model.ppi,
            segmenter.model.tiles.default_size,
            segmenter.backend,
            segmenter.precision,
            Limits(MAX_BODY_BYTES, MAX_MEGAPIXELS, MAX_PENDING_REQUESTS),
        )

    @app.post(
        "/predict",
        operation_id="predict",
        summary="The probability of a feature at each pixel of an image file",
        response_class=Response,
        responses=_RESPONSES,
        openapi_extra={"requestBody": _REQUEST_BODY},
    )
    async def predict_image(
        request: Request,
        feature: Annotated[str | None, Query(description="Required if 2+ features exist.")] = None,
        ppi: Annotated[float | None, Query(description="Overrides the file's ppi.")] = None,
        scale: Annotated[float | None, Query(description="The resampling factor.")] = None,
        white_level: Annotated[float | None, Query(description="The white pixel value.")] = None,
    ) -> Response:
        nonlocal pending_request_count
        if pending_request_count >= MAX_PENDING_REQUESTS:
            detail = f"{MAX_PENDING_REQUESTS} requests are already pending; retry in a second."
            return make_error_response(503, detail, {"Retry-After": "1"})
        pending_request_count += 1
        try:
            if unknown_names := set(request.query_params) - _QUERY_PARAMETERS:
                raise InputError(f"Unknown parameter {min(unknown_names)!r}; see /openapi.json.")
            feature = _resolve_feature(segmenter.features, feature)
            options = SheetOptions(ppi=ppi, scale=scale, white_level=white_level)
            body = await asyncio.wait_for(_read_body(request), BODY_TIMEOUT_SECONDS)
            future = executor.submit(predict_png, segmenter.predictor, body, feature, options)
            return Response(await asyncio.wrap_future(future), media_type="image/png")
        except (SheetError, InputError) as error:
            return make_error_response(413 if isinstance(error, TooLargeError) else 400, str(error))
        except (TimeoutError, ClientDisconnect):
            return make_error_response(408, f"The upload timed out after {BODY_TIMEOUT_SECONDS} s.")
        finally:
            pending_request_count -= 1

    return app


def _resolve_feature(features: list[str], requested_feature: str | None) -> str:
    if requested_feature is None and len(features) == 1:
        return features[0]
    if requested_feature is None or requested_feature not in features:
        actual = "no value" if requested_feature is None else repr(requested_feature)
        raise InputError(f"?feature= must be one of {', '.join(features)}; got {actual}.")
    return requested_feature


async def _read_body(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("The body is a multipart form; send the raw image file as the body.")
    size_error = TooLargeError(f"The body exceeds {MAX_BODY_BYTES >> 20} MB; split the image.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    chunks, byte_count = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (byte_count := byte_count + len(chunk)) > MAX_BODY_BYTES:
            raise size_error
    if not byte_count:
        raise InputError("The request has no body; send the image file as the body.")
    return b"".join(chunks)
