"""End-to-end tests of the JavaScript client in Chromium."""

import csv
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio.features
import shapely

import mapsam_edge
from mapsam_runtime.files import hash_file
from tests.helpers import GEOTRANSFORM, split_into_sheets
from tests.web.studio.drivers import open_chromium, run_studio, run_studio_command

FIXED_STEPS_COMMAND = [sys.executable, "-P", Path(__file__).with_name("fixed_steps_cli.py")]
MOSAIC_SIZE, ROAD_WIDTH = 640, 8
ROADS = shapely.MultiLineString(
    [
        [(0, 100), (250, 200), (640, 130)],
        [(0, 540), (400, 450), (640, 500)],
        [(120, 0), (190, 320), (140, 640)],
        [(520, 0), (450, 320), (500, 640)],
    ]
)
UNMAPPED_ROAD = shapely.LineString([(20, 25), (90, 45)])  # Added as a correction


@pytest.fixture
def road_scans(tmp_path):
    shape = MOSAIC_SIZE, MOSAIC_SIZE
    pixels = np.random.default_rng(0).integers(195, 215, (*shape, 3), np.uint8)
    pixels[rasterio.features.rasterize([ROADS.buffer(ROAD_WIDTH / 2)], shape) > 0] = 190, 40, 40
    return split_into_sheets(pixels, tmp_path / "scans", 2)


def read_lines_in_pixels(path, layer):
    lines = shapely.multilinestrings(shapely.from_wkb(pyogrio.raw.read(path, layer=layer)[2]))
    return shapely.affinity.affine_transform(lines, (~GEOTRANSFORM).to_shapely())


def get_sheet_origin(sheet_name):
    return MOSAIC_SIZE // 2 * np.array([int(sheet_name[1]), int(sheet_name[0])])


def label_active_region(browser):
    """Draw the roads, complete the region, and return the name of its sheet."""
    outline, page = browser.wait_for_region(), browser.page
    sheet_name = page.locator("#sheet-name").inner_text()
    if page.locator("#suggestions").is_visible():
        page.keyboard.press("x")
    sheet_roads = shapely.affinity.translate(ROADS, *-get_sheet_origin(sheet_name))
    for line in shapely.get_parts(sheet_roads):
        if (clipped_line := line.intersection(outline)).length > 10:
            browser.draw_geometry(clipped_line.coords)
    page.keyboard.press("f")
    page.locator("#complete").wait_for(state="hidden")
    return sheet_name


def test_studio_labels_trains_infers_and_merges_corrected_layer(road_scans, tmp_path):
    scan_hashes = {path: hash_file(path) for path in road_scans.iterdir()}
    with (
        run_studio_command(road_scans, cwd=tmp_path, program=FIXED_STEPS_COMMAND) as studio,
        open_chromium(studio.base_url) as browser,
    ):
        page = browser.page
        page.locator("#no-features").wait_for()
        page.get_by_label("Name").fill("roads")
        browser.click_button("Add")
        browser.click_button("Propose one")
        labelled_sheet_names = {label_active_region(browser)}
        browser.wait_for_text("on 1 square")
        browser.wait_for_overlay(2001)
        page.keyboard.press("1")
        assert browser.count_overlay_pixels() == 0
        page.keyboard.press("1")

        page.keyboard.press("n")
        page.locator("#suggestions").wait_for()
        assert page.locator("#complete").is_disabled()
        page.keyboard.press("a")
        page.locator(".editable").first.wait_for()
        page.reload()
        page.locator(".editable").first.wait_for()
        page.keyboard.press("z")
        page.locator(".editable").first.wait_for(state="detached")
        labelled_sheet_names.add(label_active_region(browser))
        browser.wait_for_text("on 2 squares")

        browser.click_button("Run")
        browser.click_button("Make the model")
        browser.click_button("Stop")
        browser.wait_for_text("Stopped")
        browser.click_button("Make the model")
        browser.wait_for_text("The model is ready")
        browser.click_button("Process all sheets")
        page.locator("#infer-step #task-messages", has_text="4 of 4").wait_for()

        browser.click_button("Review")
        sheet_name = min({path.name for path in scan_hashes} - labelled_sheet_names)
        page.locator("#results").get_by_role("button", name=sheet_name).click()
        page.locator("#sheet-name", has_text=sheet_name).wait_for()
        browser.wait_for_overlay(2001)
        page.keyboard.press("j")
        page.locator("#review-message", has_text="1 of").wait_for()
        page.keyboard.press("p")
        page.keyboard.press("Space")
        browser.wait_for_region()
        if page.locator("#suggestions").is_visible():
            page.keyboard.press("a")
            page.keyboard.press("d")
        browser.draw_geometry(UNMAPPED_ROAD.coords)
        page.keyboard.press("f")
        browser.click_button("Good")
        page.locator("#results-hint", has_text="1 of 4").wait_for()

        browser.click_button("Run")
        with page.expect_download() as download:
            browser.click_button("Make and download")
        download.value.save_as(tmp_path / "downloaded.gpkg")
        assert not browser.errors
        assert all(url.startswith((studio.base_url, "data:")) for url in browser.request_urls)

    correction = shapely.affinity.translate(UNMAPPED_ROAD, *get_sheet_origin(sheet_name))
    actual = read_lines_in_pixels(tmp_path / "downloaded.gpkg", "roads")
    expected = ROADS.union(correction)
    assert actual.difference(expected.buffer(3)).length < 0.05 * expected.length
    assert expected.difference(actual.buffer(3)).length < 0.05 * expected.length
    assert correction.difference(actual.buffer(3)).length < ROAD_WIDTH
    assert {path: hash_file(path) for path in road_scans.iterdir()} == scan_hashes
    with mapsam_edge.report(tmp_path / "scans.studio/results").table.open(encoding="utf-8") as file:
        # "mark" is the public name of the review status column.
        review_statuses = {row["sheet"]: row["mark"] for row in csv.DictReader(file) if row["mark"]}
    assert review_statuses == {sheet_name: "good"}


def test_editor_supports_keyboard_and_mouse_and_escapes_names(road_scans, red_segmenter, tmp_path):
    html_name = '<img src=x onerror="alert(1)">&amp;.tif'
    (road_scans / "00.tif").rename(road_scans / html_name)
    (road_scans / "<b>broken.tif").write_bytes(b"II*\0")
    mapsam_edge.infer(red_segmenter, road_scans, tmp_path / "results", vectors="polygons")
    with (
        run_studio(tmp_path / "results", tmp_path / "project") as client,
        open_chromium(client.base_url) as browser,
    ):
        page = browser.page
        page.locator("#incomplete-messages", has_text="<b>broken.tif: ").wait_for()
        page.get_by_role("button", name=html_name).click()
        page.locator("#sheet-name", has_text=html_name).wait_for()
        browser.click_button("Correct a place")
        browser.click_point((100, 100))
        browser.click_button("Reject all")
        for key, press_count in (("ArrowRight", 0), ("ArrowRight", 6), ("ArrowDown", 6)):
            for _ in range(press_count):
                page.keyboard.press(key)
            page.keyboard.press("Space")
        page.keyboard.press("Enter")
        page.locator(".editable").wait_for()
        page.keyboard.press("s")
        page.locator(".leaflet-editing-icon").first.wait_for()
        page.mouse.move(*browser.to_screen_point((160, 160)))
        page.mouse.down()
        page.mouse.move(*browser.to_screen_point((100, 150)), steps=4)
        with page.expect_response("**/edit"):
            page.mouse.up()
        browser.click_button("Cut away")
        browser.draw_geometry([(90, 140), (115, 140), (115, 158), (90, 158)])
        page.keyboard.press("s")
        browser.click_button("Delete")
        page.locator(".editable").wait_for(state="detached")
        for _ in range(2):
            with page.expect_response("**/undo"):
                browser.click_button("Undo")
        assert page.locator("aside img, aside b").count() == 0 and not browser.errors
    (triangle,) = shapely.from_wkb(
        pyogrio.raw.read(tmp_path / "project/labels.gpkg", layer="red")[2]
    )
    vertices = [~GEOTRANSFORM @ point for point in triangle.exterior.coords[:-1]]
    assert len(vertices) == 3 and min(np.hypot(x - 100, y - 150) for x, y in vertices) < 2
