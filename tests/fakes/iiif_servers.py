"""IIIF servers on loopback (IIPImage, and a fake with fault injection), and IIIF documents."""

import contextlib
import io
import json
import math
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import tifffile
from PIL import Image

from tests.helpers import wait_until

IIPSRV_PATH = "/usr/lib/iipimage-server/iipsrv.fcgi"
TILE_SIZE = 200


@contextlib.contextmanager
def run_iipimage(directory, pixels):
    """Yield the URL of the image service. Requires the packages iipimage-server and lighttpd."""
    image = Image.fromarray(pixels)
    with tifffile.TiffWriter(directory / "sheet.tif") as tiff:
        for zoom_level in range(max(1, math.ceil(math.log2(max(image.size) / 256)) + 1)):
            bounds = 0, 0, image.width >> zoom_level, image.height >> zoom_level
            overview = np.asarray(image.reduce(2**zoom_level).crop(bounds))
            tiff.write(overview, tile=(256, 256), metadata=None)
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        port_number = temporary_socket.getsockname()[1]
    (directory / "lighttpd.conf").write_text(f"""
server.modules = ("mod_fastcgi")
server.document-root = "{directory}"
server.bind = "127.0.0.1"
server.port = {port_number}
fastcgi.server = ("/iip" => (("socket" => "{directory}/s", "check-local" => "disable",
  "max-procs" => 1,
  "bin-path" => "{IIPSRV_PATH}",
  "bin-environment" => ("FILESYSTEM_PREFIX" => "{directory}/", "JPEG_QUALITY" => "95"))))
""")

    def is_server_listening():
        assert process.poll() is None, f"lighttpd exited with status {process.returncode}"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port_number)) == 0

    command = ["lighttpd", "-D", "-f", directory / "lighttpd.conf"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_server_listening)
            yield f"http://127.0.0.1:{port_number}/iip?IIIF=sheet.tif"
        finally:
            process.terminate()


class FakeIiifServer(ThreadingHTTPServer):
    """Serves `pixels` at /image, and `documents` by path.

    `intercept_request(path)` may return a (status, headers, body) that replaces the response.
    """

    def __init__(
        self, pixels, api_version=2, compliance_level=1, host="127.0.0.1", **info_overrides
    ):
        super().__init__((host, 0), _RequestHandler)
        self.image, self.api_version = Image.fromarray(pixels), api_version
        self.is_static = compliance_level == 0
        self.base_url = f"http://{host}:{self.server_port}"
        self.service_url = f"{self.base_url}/image"
        self.request_paths, self.user_agents = [], set()
        self.intercept_request = lambda path: None
        self.active_request_count = self.max_concurrency = 0
        self.lock = threading.Lock()
        profile = f"level{compliance_level}"
        self.info = {
            "@context": f"http://iiif.io/api/image/{api_version}/context.json",
            "id" if api_version == 3 else "@id": self.service_url,
            "profile": profile
            if api_version == 3
            else [f"http://iiif.io/api/image/2/{profile}.json"],
            "width": self.image.width,
            "height": self.image.height,
            "tiles": [{"width": TILE_SIZE, "scaleFactors": [1, 2, 4]}],
        } | info_overrides
        self.documents = {"/image/info.json": self.info}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore errors: the client closes connections early by design."""

    @property
    def tile_paths(self):
        return [path for path in self.request_paths if path.endswith(".jpg")]

    def build_response(self, path):
        if path in self.documents:
            return 200, {}, json.dumps(self.documents[path]).encode()
        if not path.endswith("/0/default.jpg"):
            return 404, {}, b""
        region, size = path.split("/")[2:4]
        bounds = (0, 0, *self.image.size) if region == "full" else map(int, region.split(","))
        left, top, width, height = bounds
        width_text, _, height_text = str(width if size in ("full", "max") else size).partition(",")
        output_width = int(width_text)
        output_height = int(height_text or math.ceil(height * output_width / width))
        is_canonical_size = (size == "full" or size.endswith(",")) == (self.api_version == 2)
        is_on_grid = not self.info.get("tiles") or not (left % TILE_SIZE or top % TILE_SIZE)
        exceeds_max_area = output_width * output_height > self.info.get("maxArea", math.inf)
        if exceeds_max_area or (self.is_static and not (is_canonical_size and is_on_grid)):
            return 400, {}, b""
        tile, buffer = self.image.crop((left, top, left + width, top + height)), io.BytesIO()
        tile = tile.resize((output_width, output_height), Image.Resampling.BOX)
        tile.save(buffer, "JPEG", quality=95)
        return 200, {}, buffer.getvalue()


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.request_paths.append(self.path)
            server.user_agents.add(self.headers["User-Agent"])
            server.active_request_count += 1
            server.max_concurrency = max(server.max_concurrency, server.active_request_count)
        response = server.intercept_request(self.path) or server.build_response(self.path)
        with server.lock:
            server.active_request_count -= 1
        status_code, headers, body = response
        self.send_response(status_code)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = "Content-Length" in headers

    def log_message(self, *arguments):
        """Disable request logging."""


def build_manifest(api_version, service_url, image_size):
    """Return a Presentation API manifest with one canvas of `image_size` (width, height)."""
    label = "Atlas: one/two"
    if api_version == 2:
        canvas = {"images": [{"resource": {"service": {"@id": service_url, "profile": "level1"}}}]}
        return {"@type": "sc:Manifest", "label": label, "sequences": [{"canvases": [canvas]}]}
    body = {"type": "Image", "service": [{"id": service_url, "type": "ImageService3"}]}
    annotation_pages = [{"items": [{"body": body}]}]
    canvas = {
        "id": "canvas0",
        "width": image_size[0],
        "height": image_size[1],
        "items": annotation_pages,
    }
    return {"type": "Manifest", "label": {"en": [label]}, "items": [canvas]}


def build_annotation(
    service_url, image_size, outline, annotation_id="map-1", west_longitude=7.44, **body_properties
):
    """Return a Georeference Annotation in Allmaps' format, with 1e-5 degrees per pixel."""
    width, height = image_size
    points = " ".join(f"{x},{y}" for x, y in outline)
    source = {"id": service_url, "type": "ImageService2", "width": width, "height": height}
    selector = {"type": "SvgSelector", "value": f'<svg><polygon points="{points}"/></svg>'}
    control_points = [
        {
            "properties": {"resourceCoords": [x, y]},
            "geometry": {"coordinates": [west_longitude + x / 1e5, 47 - y / 1e5]},
        }
        for x, y in [(0, 0), (width, 0), (width, height), (0, height)]
    ]
    return {
        "id": annotation_id,
        "type": "Annotation",
        "motivation": "georeferencing",
        "target": {"type": "SpecificResource", "source": source, "selector": selector},
        "body": {"type": "FeatureCollection", "features": control_points, **body_properties},
    }
