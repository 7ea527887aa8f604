import pytest

from mapsam_runtime.sheets.iiif import http_client
from tests.fakes.iiif_servers import FakeIiifServer
from tests.runtime.sheets.iiif.helpers import PIXELS, BlockedRequestError


@pytest.fixture(autouse=True)
def _restrict_to_loopback(monkeypatch):
    """The sample documents refer to real servers, which no test may contact."""
    send_request = http_client._send_request

    def send_loopback_request(link, media_types):
        if not link.url.startswith("http://127.0.0."):
            raise BlockedRequestError("tests connect only to loopback.", path=link.url)
        return send_request(link, media_types)

    monkeypatch.setattr(http_client, "_send_request", send_loopback_request)
    monkeypatch.setattr(http_client, "_host_states", {})
    monkeypatch.setattr(http_client, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server():
    with FakeIiifServer(PIXELS) as running_server:
        yield running_server
