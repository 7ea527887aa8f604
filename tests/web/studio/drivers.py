"""Drivers for the studio: its command, its HTTP API and its client in Chromium."""

import contextlib
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import shapely
import urllib3

import mapsam_edge
from tests.helpers import CLI_COMMAND, run_server

TIMEOUT_SECONDS = 100
LINE_POINTS = [[40, 60], [150, 70]]
POLYGON_RING = [[50, 90], [100, 90], [100, 140], [50, 140], [50, 90]]
CHROMIUM_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
COMMAND_WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from mapsam_edge.cli import main; main()",
]


def read_server_url(process):
    line = next((line for line in process.stdout if "http://" in line), None)
    assert line, process.stderr.read()
    return next(word for word in line.split() if word.startswith("http://"))


@contextlib.contextmanager
def run_studio_command(*arguments, program=CLI_COMMAND, **popen_options):
    """Yield the process of `mapsam-edge studio`, with the additional attribute `base_url`."""
    command = [*program, "studio", *map(str, arguments), "--no-browser", "--port", "0"]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipe_options, **popen_options) as process:
        try:
            process.base_url = read_server_url(process)
            yield process
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1] == "" or process.returncode == -signal.SIGKILL


@contextlib.contextmanager
def run_studio(path, project=None):
    """Yield a client of a studio that runs in a thread."""
    with run_server(mapsam_edge.studio, path, project=project, browser=False) as base_url:
        yield StudioClient(base_url)


class StudioClient:
    """Routes are relative to /api/."""

    def __init__(self, base_url):
        self.base_url, self._pool = base_url, urllib3.PoolManager(maxsize=6, retries=False)

    def send_request(self, method, route, body=None):
        return self._pool.request(method, f"{self.base_url}api/{route}", json=body)

    def call_api(self, method, route, body=None):
        response = self.send_request(method, route, body)
        assert response.status == 200, response.data
        return response.json()

    def find_sheet_route(self, sheet_name, page=1):
        (row,) = self.call_api("GET", f"sheets?search={sheet_name}")["rows"]
        return f"sheets/{row['sheet_id']}/{page}"

    def add_feature(self, name, geometry_type, **fields):
        self.call_api("PUT", "features", {"name": name, "geometry_type": geometry_type} | fields)

    def add_region(self, sheet_route, centre, region_size=128):
        """Return the route of the region."""
        body = {"centre": centre, "size": region_size}
        response = self.call_api("POST", f"{sheet_route}/regions", body)
        return f"{sheet_route}/regions/{response['region_id']}"

    def add_geometry(self, region_route, feature, *rings, replaced_id=None):
        geometry = {"feature": feature, "rings": rings, "replaced_id": replaced_id}
        return self.call_api("POST", f"{region_route}/edit", {"add": [geometry]})

    def complete_region(self, region_route):
        self.call_api("POST", f"{region_route}/complete")

    def get_geometries(self, sheet_route):
        annotations = self.call_api("GET", f"{sheet_route}/labels")["annotations"]
        return [shapely.geometry.shape(annotation["geometry"]) for annotation in annotations]

    def get_state(self):
        return self.call_api("GET", "state")

    def run_task(self, task_name):
        """Return the final status of the task."""
        self.call_api("POST", f"tasks/{task_name}", {})
        while (status := self.get_state()["task"])["state"] == "running":
            time.sleep(0.2)
        return status


class StudioBrowser:
    """Points are (x, y) in sheet pixels."""

    def __init__(self, page):
        self.page, self.errors, self.request_urls = page, [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda entry: entry.type == "error" and self.errors.append(entry.text))
        page.on("request", lambda request: self.request_urls.append(request.url))

    def evaluate_script(self, script, argument=None):
        """`script` is a function body that can use `map`, `sheet` and `argument`."""
        imports = "const { map, sheet } = await import('./viewer.js');"
        return self.page.evaluate(f"async (argument) => {{ {imports} {script} }}", argument)

    def to_screen_point(self, point):
        script = "const { x, y } = map.latLngToContainerPoint(argument.reverse()); return [x, y];"
        map_box = self.page.locator("#map").bounding_box()
        offset = self.evaluate_script(script, list(map(float, point)))
        return np.add(offset, (map_box["x"], map_box["y"]))

    def click_point(self, point):
        self.page.mouse.click(*self.to_screen_point(point))

    def draw_geometry(self, points):
        for point in points:
            self.click_point(point)
            self.page.wait_for_timeout(70)  # Leaflet.draw ignores clicks less than 50 ms apart.
        with self.page.expect_response(lambda response: response.url.endswith(("/edit", "/erase"))):
            self.page.keyboard.press("Enter")
        self.page.wait_for_timeout(100)

    def click_button(self, caption):
        self.page.get_by_role("button", name=caption, exact=True).click()

    def wait_for_text(self, text):
        self.page.get_by_text(text).locator("visible=true").first.wait_for()

    def wait_for_region(self):
        """Return the outline of the active region, once it is editable."""
        self.page.locator("#complete").wait_for()
        script = """
            const { editorState } = await import("./region.js");
            const { regions } = await (await fetch(`api/${sheet.route}/labels`)).json();
            return regions.find((region) => region.region_id === editorState.regionId).bounds;"""
        return shapely.box(*self.evaluate_script(script))

    def count_overlay_pixels(self):
        return self.page.evaluate(
            """() => [...document.querySelectorAll(".prediction canvas")].reduce((total, canvas) =>
                total + canvas.getContext("2d").getImageData(0, 0, 512, 512).data
                    .filter((value, index) => index % 4 === 3 && value).length, 0)"""
        )

    def wait_for_overlay(self, min_pixel_count):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.count_overlay_pixels() < min_pixel_count:
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(200)


@contextlib.contextmanager
def open_chromium(url):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = chromium.new_page(viewport={"width": 1366, "height": 700})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        browser = StudioBrowser(page)
        page.goto(url)
        try:
            yield browser
        except Exception:
            print(page.inner_text("body"), browser.errors, file=sys.stderr)
            raise
