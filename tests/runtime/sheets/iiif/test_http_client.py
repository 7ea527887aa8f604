import pytest

from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.iiif import http_client
from mapsam_runtime.sheets.iiif.documents import list_images
from mapsam_runtime.sheets.source import ReadOptions
from tests.fakes.iiif_servers import FakeIiifServer, build_manifest
from tests.runtime.sheets.iiif.helpers import IMAGE_SIZE, PIXELS


def test_fetch_waits_for_retry_after(server, monkeypatch):
    sleep_durations, responses = [], [(429, {"Retry-After": "50"}, b"")]
    monkeypatch.setattr(http_client.time, "sleep", sleep_durations.append)
    server.intercept_request = lambda path: responses.pop() if responses else None
    assert open_sheet(server.service_url).shape == (603, 777)
    assert max(sleep_durations) > 40


def test_fetch_json_enforces_size_limit(server, monkeypatch):
    monkeypatch.setattr(http_client, "MAX_DOCUMENT_BYTES", 20)
    with pytest.raises(SheetError, match="limit of 0 MB"):
        http_client.fetch_json(http_client.Link(f"{server.service_url}/info.json"))


@pytest.mark.parametrize("path", ["/manifest.json", "/redirect.json", "/image/info.json"])
def test_public_server_cannot_refer_to_private_address(server, monkeypatch, path):
    monkeypatch.setattr(
        http_client, "is_public_address", lambda ip_address: ip_address == "127.0.0.2"
    )
    with FakeIiifServer(PIXELS, host="127.0.0.2", **{"@id": server.service_url}) as public_server:
        public_server.documents["/manifest.json"] = build_manifest(
            3, server.service_url, IMAGE_SIZE
        )
        redirect = (302, {"Location": f"{server.service_url}/info.json"}, b"")
        public_server.intercept_request = {"/redirect.json": redirect}.get
        (entry,) = list_images(public_server.base_url + path)
        with pytest.raises(http_client.PrivateAddressError):
            next(entry.source.open_page(1, ReadOptions()).read_strips())
    assert not server.request_paths


def test_is_public_address_rejects_reserved_ranges():
    ipv4_addresses = ["127.0.0.1", "10.1.2.3", "192.168.0.1", "169.254.1.1", "0.0.0.0"]
    ipv6_addresses = ["::1", "::ffff:10.0.0.1", "fe80::1%eth0"]
    assert not any(map(http_client.is_public_address, ipv4_addresses + ipv6_addresses))
    assert http_client.is_public_address("93.184.216.34")
