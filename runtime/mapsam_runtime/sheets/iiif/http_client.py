"""An HTTP client with connection limits, retries, size limits and a private-address check."""

import ipaddress
import json
import socket
import threading
import time
import urllib.request
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote, urljoin

import urllib3
from urllib3.util import parse_url

from mapsam_runtime.errors import AccessError, SheetError, describe_cause

MAX_CONNECTIONS = 4  # Per host
MAX_ATTEMPTS = 4
INITIAL_BACKOFF_SECONDS = 0.5  # Doubles after each failed attempt
MAX_RETRY_AFTER_SECONDS = 120.0
SOCKET_TIMEOUT = urllib3.Timeout(connect=10, read=30)
RESPONSE_TIMEOUT_SECONDS = 180.0
MAX_DOCUMENT_BYTES = 50_000_000
_MAX_REDIRECTS = 5
_RETRYABLE_STATUSES = (408, 425, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Link:
    """`public_only` is set if `url` came from a public host's document or redirect."""

    url: str
    public_only: bool = False


class NotFoundError(SheetError):
    """The response has an error status that is neither retryable nor 401 or 403."""


class PrivateAddressError(SheetError):
    """A link with `public_only` resolves to a private IP address."""


class _RetryableError(Exception):
    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class _HostState:
    def __init__(self) -> None:
        self.semaphore = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self.next_request_time = 0.0  # Retry-After applies to every request to the host.


_host_states: dict[str, _HostState] = {}


def is_public_address(ip_address: str) -> bool:
    parsed_address = ipaddress.ip_address(ip_address.partition("%")[0])
    return (getattr(parsed_address, "ipv4_mapped", None) or parsed_address).is_global


def fetch_json(link: Link) -> tuple[Any, Link]:
    """Return the parsed document, and `link` after redirects."""
    media_types = "application/ld+json, application/json"
    content, final_link = fetch_bytes(link, MAX_DOCUMENT_BYTES, media_types)
    try:
        return json.loads(content), final_link
    except (ValueError, RecursionError) as error:
        hint = "pass the URL of a manifest, an info.json or an annotation"
        raise SheetError(f"the response is not a IIIF document; {hint}.", path=link.url) from error


def fetch_bytes(link: Link, max_bytes: int, media_types: str) -> tuple[bytes, Link]:
    initial_url = link.url
    for _ in range(_MAX_REDIRECTS + 1):
        content, link = _fetch_with_retries(link, max_bytes, media_types)
        if content is not None:
            return content, link
    raise SheetError(f"more than {_MAX_REDIRECTS} redirects; check the URL.", path=initial_url)


def _fetch_with_retries(link: Link, max_bytes: int, media_types: str) -> tuple[bytes | None, Link]:
    """Return the content and its link or, for a redirect, None and the target link."""
    host_state = _host_states.setdefault(str(_parse_http_url(link).host), _HostState())
    for attempt in range(MAX_ATTEMPTS):
        try:
            with host_state.semaphore:
                time.sleep(max(0.0, host_state.next_request_time - time.monotonic()))
                return _fetch_once(link, max_bytes, media_types)
        except (_RetryableError, urllib3.exceptions.HTTPError, OSError) as error:
            reason = describe_cause(error)
            retry_after = error.retry_after if isinstance(error, _RetryableError) else None
        if retry_after is not None and retry_after > MAX_RETRY_AFTER_SECONDS:
            reason = f"the server's Retry-After is {retry_after:.0f} seconds"
            break
        if retry_after is not None:
            retry_time = time.monotonic() + retry_after
            host_state.next_request_time = max(host_state.next_request_time, retry_time)
        elif attempt + 1 < MAX_ATTEMPTS:
            time.sleep(INITIAL_BACKOFF_SECONDS * 2**attempt)
    raise AccessError(f"the request failed ({reason}); run the command again.", path=link.url)


def _parse_http_url(link: Link) -> urllib3.util.Url:
    try:
        url = parse_url(link.url)
    except ValueError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host:
        raise SheetError("the URL is invalid; pass an http or https URL.", path=link.url[:200])
    return url


def _fetch_once(link: Link, max_bytes: int, media_types: str) -> tuple[bytes | None, Link]:
    response, is_public_host = _send_request(link, media_types)
    url, public_only = link.url, link.public_only or is_public_host
    try:
        if location := response.get_redirect_location():
            return None, Link(urljoin(url, location), public_only)
        status_text = f"HTTP {response.status}"
        if response.status in _RETRYABLE_STATUSES:
            raise _RetryableError(status_text, urllib3.Retry().get_retry_after(response))
        if response.status in (401, 403):
            raise SheetError(f"access is denied ({status_text}); contact the publisher.", path=url)
        if response.status != 200:
            raise NotFoundError(f"resource not found ({status_text}); check the URL.", path=url)
        return _read_body(response, url, max_bytes), Link(url, public_only)
    finally:
        if not response.isclosed():  # Unread data would be parsed as the next response.
            response.close()
        response.release_conn()


def _read_body(response: Any, url: str, max_bytes: int) -> bytes:
    content, deadline = bytearray(), time.monotonic() + RESPONSE_TIMEOUT_SECONDS
    while chunk := response.read1(1 << 16, decode_content=True):
        content += chunk
        if max(len(content), response.length_remaining or 0) > max_bytes:
            message = f"the response exceeds the limit of {max_bytes // 10**6} MB; check the URL."
            raise SheetError(message, path=url)
        if time.monotonic() > deadline:
            raise _RetryableError(f"timeout after {RESPONSE_TIMEOUT_SECONDS:.0f} seconds")
    return bytes(content)


def _send_request(link: Link, media_types: str) -> tuple[Any, bool]:
    """Return the response, and whether its host is public."""
    url = _parse_http_url(link)
    scheme, hostname = str(url.scheme), str(url.host).strip("[]")
    port = url.port or (443 if scheme == "https" else 80)
    bypasses_proxy = urllib.request.proxy_bypass(hostname)
    proxy_url = None if bypasses_proxy else urllib.request.getproxies().get(scheme)
    try:
        address_infos = socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        if not proxy_url:
            raise
        address_infos = []  # Behind a proxy, only the proxy may resolve external hostnames.
    ip_addresses = list(dict.fromkeys(str(address_info[4][0]) for address_info in address_infos))
    if link.public_only and not all(map(is_public_address, ip_addresses)):
        reason = "a public server refers to this private address, which is blocked"
        raise PrivateAddressError(f"{reason}; if trusted, pass the URL directly.", path=link.url)
    is_public_host = not ip_addresses or any(map(is_public_address, ip_addresses))
    headers = {"User-Agent": _get_user_agent(), "Accept": media_types, "Accept-Encoding": "gzip"}
    options: dict[str, Any] = {"retries": False, "redirect": False, "preload_content": False}
    options |= {"headers": headers | {"Host": str(url.netloc)}, "timeout": SOCKET_TIMEOUT}
    if proxy_url:
        return _get_proxy_manager(proxy_url).request("GET", link.url, **options), is_public_host
    # Connect to the IP address that was checked, which prevents DNS rebinding.
    for ip_address in ip_addresses:
        try:
            pool = _get_connection_pool(scheme, hostname, ip_address, port)
            return pool.urlopen("GET", url.request_uri, **options), is_public_host
        except urllib3.exceptions.ConnectTimeoutError:
            if ip_address == ip_addresses[-1]:
                raise
    raise _RetryableError(f"{hostname} has no IP address")


@cache
def _get_connection_pool(scheme: str, hostname: str, ip_address: str, port: int) -> Any:
    if scheme == "http":
        return urllib3.HTTPConnectionPool(ip_address, port, maxsize=MAX_CONNECTIONS)
    tls_options: dict[str, Any] = {"server_hostname": hostname, "assert_hostname": hostname}
    return urllib3.HTTPSConnectionPool(ip_address, port, maxsize=MAX_CONNECTIONS, **tls_options)


@cache
def _get_proxy_manager(proxy_url: str) -> urllib3.ProxyManager:
    url = parse_url(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
    auth_headers = urllib3.make_headers(proxy_basic_auth=unquote(url.auth)) if url.auth else None
    return urllib3.ProxyManager(url.url, proxy_headers=auth_headers, maxsize=MAX_CONNECTIONS)


@cache
def _get_user_agent() -> str:
    return f"mapsam-edge/{version('mapsam-edge')} (finds features in historical maps)"
