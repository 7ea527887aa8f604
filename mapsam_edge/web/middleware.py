"""ASGI middleware that rejects cross-origin requests and requests without the access token."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CONTENT_SECURITY_POLICY = b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


def is_loopback(host: str) -> bool:
    ip_address = _parse_ip_address(host)
    return host == "localhost" if ip_address is None else ip_address.is_loopback


def make_error_response(
    status_code: int, detail: str, headers: dict[str, str] | None = None
) -> Response:
    # `detail` may contain a file name that is not valid Unicode.
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status_code, headers)


class AccessControlMiddleware:
    """`host` is the server's bind address. With `token=None`, no authentication is required."""

    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        self._app, self._host, self._token = app, host.lower(), token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *_SECURITY_HEADERS]
            await send(message)

        handler = self._intercept_request(Request(scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return an error or a login redirect, or None if the application may handle `request`."""
        headers, is_root_path = request.headers, request.url.path == "/"
        if not self._is_allowed_host(host := headers.get("host", "")):
            return make_error_response(403, f"Host {host!r} is not allowed; use the printed URL.")
        is_cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_cross_origin = headers.get("origin") not in (None, f"http://{host}")
        is_navigation = is_root_path and headers.get("sec-fetch-dest") == "document"
        if is_cross_origin or (is_cross_site and not is_navigation):
            return make_error_response(403, "Origin and Sec-Fetch-Site must be same-origin.")
        if self._token is None:
            return None

        cookie_name = f"mapsam-edge-{request.scope['server'][1]}"  # Cookies are not port-specific.
        if is_root_path and self._is_valid_token(request.query_params.get("token", "")):
            redirect = RedirectResponse("/", 303)
            redirect.set_cookie(cookie_name, self._token, httponly=True, samesite="strict")
            return redirect
        bearer_token = headers.get("authorization", "").partition(" ")[2]
        if any(map(self._is_valid_token, (bearer_token, request.cookies.get(cookie_name, "")))):
            return None
        detail = "A valid token is required; use the printed URL, or Authorization: Bearer TOKEN."
        return make_error_response(401, detail, {"WWW-Authenticate": "Bearer"})

    def _is_allowed_host(self, host_header: str) -> bool:
        """Prevent DNS rebinding, which works with a domain name but not with an IP address."""
        try:
            hostname = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        if is_loopback(self._host):
            return is_loopback(hostname)
        local_hostnames = "localhost", self._host, socket.gethostname().lower()
        return hostname in local_hostnames or _parse_ip_address(hostname) is not None

    def _is_valid_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), str(self._token).encode())


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None
