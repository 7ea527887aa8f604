import socket
from contextlib import closing

import pytest
import urllib3

import mapsam_edge
from mapsam_edge.web.server import HttpServer
from mapsam_runtime.errors import InputError
from tests.helpers import run_server

http_pool = urllib3.PoolManager(retries=False)


@pytest.mark.parametrize("command", ["serve", "studio"])
def test_middleware_checks_token_host_and_origin(
    command, no_trainer, red_segmenter, scan_directory, tmp_path
):
    engine_or_scans, options = red_segmenter, {"token": "a-long-enough-secret"}
    if command == "studio":
        engine_or_scans, options = (
            scan_directory,
            options | {"project": tmp_path / "p", "browser": False},
        )
    with run_server(getattr(mapsam_edge, command), engine_or_scans, **options) as login_url:
        base_url, token = login_url.split("?token=")
        auth_headers = {"Authorization": f"Bearer {token}"}
        cookie = http_pool.request("GET", login_url, redirect=False).headers["set-cookie"]
        for headers, expected_status in (
            (auth_headers, 200),
            ({"Cookie": cookie.split(";")[0], "Origin": base_url[:-1]}, 200),
            ({}, 401),
            ({"Authorization": "Bearer incorrect"}, 401),
            (auth_headers | {"Host": "localhost.example.org"}, 403),
            (auth_headers | {"Origin": "http://localhost:1"}, 403),
            (auth_headers | {"Origin": "null"}, 403),
            (auth_headers | {"Sec-Fetch-Site": "cross-site"}, 403),
        ):
            assert http_pool.request("GET", base_url, headers=headers).status == expected_status, (
                headers
            )


def test_server_generates_token_for_non_loopback_host(red_segmenter, monkeypatch):
    create_server = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda _, family: create_server(("127.0.0.1", 0)))
    with run_server(mapsam_edge.serve, red_segmenter, host="0.0.0.0") as login_url:
        url = urllib3.util.parse_url(login_url)
        assert len(url.query) > 30
        assert http_pool.request("GET", f"http://127.0.0.1:{url.port}/model").status == 401


@pytest.mark.parametrize("token", ["short", "contains some spaces", "a" * 201])
def test_server_rejects_invalid_token_without_printing_it(token):
    with pytest.raises(InputError, match=f"--token.*{len(token)}") as exc_info:
        HttpServer("127.0.0.1", 0, token)
    assert token not in str(exc_info.value)


def test_serve_reports_port_in_use(red_segmenter):
    with closing(HttpServer("127.0.0.1", 0, None)) as server:
        bound_port = urllib3.util.parse_url(server.url).port
        with pytest.raises(InputError, match=f"{bound_port}.*--port"):
            mapsam_edge.serve(red_segmenter, port=bound_port)
