import csv
import datetime
import html
import json
import re

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mapsam_edge
from mapsam_edge.labels.layouts import require_pairs
from mapsam_edge.reporting.csv_report import _escape_formula
from mapsam_runtime.errors import InputError
from mapsam_runtime.tiling.pipeline import predict_image
from tests.helpers import (
    compute_iou,
    draw_sheet,
    read_pixels,
    run_chromium,
    write_raster,
    write_sheets,
)
from tests.labels.label_helpers import load_samples

MARKUP_NAME, FORMULA_NAME = "<img src=x onerror=document.title='run'> #1 & 100%.tif", "=1+1;@x.tif"


@pytest.fixture(scope="module")
def results_directory(red_segmenter, tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("report")
    sheet_names = [MARKUP_NAME, FORMULA_NAME, "box/Zürich.tif", "d.tif", "e.tif", "f.tif"]
    for seed, filename in enumerate(sheet_names):
        write_raster(root_directory / "in" / filename, draw_sheet(400, 600, seed)[0])
    faded_pixels = draw_sheet(400, 600)[0] * 0.46 + 0.54 * np.array([215, 205, 185])
    write_raster(root_directory / "in/faded.tif", faded_pixels.astype(np.uint8))
    write_raster(root_directory / "in/all red.tif", np.full((400, 600, 3), (220, 20, 20), np.uint8))
    (root_directory / "in/<b>truncated.tif").write_bytes(b"II*\0")
    mapsam_edge.infer(red_segmenter, root_directory / "in", root_directory / "out", vectors="lines")
    return root_directory / "out"


def read_report_rows(output_directory):
    with mapsam_edge.report(output_directory).table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_statuses(output_directory):
    return sorted((row["sheet"][:5], row["status"]) for row in read_report_rows(output_directory))


def write_page_with_script(output_directory, script):
    path = output_directory / "with-script.html"
    page_text = mapsam_edge.report(output_directory).page.read_text("utf-8")
    path.write_text(f"{page_text}<script>{script}</script>", "utf-8")
    return path


def test_report_rejects_directory_without_results(tmp_path):
    with pytest.raises(InputError) as exc_info:
        mapsam_edge.report(tmp_path)
    assert exc_info.value.path == str(tmp_path)


def test_csv_ranks_uncertain_and_outlier_sheets_first(results_directory):
    report = mapsam_edge.report(results_directory)
    failed_row, *rows = read_report_rows(results_directory)
    assert (report.done, report.failed) == (8, 1)
    assert failed_row["status"] == "failed" and failed_row["note"].startswith("<b>truncated.tif: ")
    assert {row["sheet"] for row in rows[:2]} == {"faded.tif", "all red.tif"}
    assert {MARKUP_NAME, "'=1+1;'@x.tif", "box/Zürich.tif"} < {row["sheet"] for row in rows}


@given(st.text('=+-@;\t\r\n "a'))
def test_escape_formula_leaves_no_cell_that_starts_a_formula(text):
    actual = _escape_formula(text)
    cells = re.split(r"[;\t\r\n]", actual)
    assert not any(cell.lstrip(' "').startswith(("=", "+", "-", "@")) for cell in cells)
    assert actual.replace("'", "") == text


def test_report_paths_are_relative(results_directory):
    actual = {row["input"] for row in read_report_rows(results_directory)}
    assert {"box/Zürich.tif", "<b>truncated.tif"} < actual
    for filename in ("report.html", "report.csv"):
        report_text = (results_directory / filename).read_text("utf-8")
        assert str(results_directory.parent) not in report_text


def test_html_shows_images_links_and_escaped_names(results_directory, tmp_path):
    script = """
    const images = [...document.images];
    const getPosition = () => getComputedStyle(images[0]).objectPosition;
    for (const image of images) image.loading = "eager";
    setTimeout(() => {
      const initialPosition = getPosition();
      const loadedCount = images.filter((image) => image.naturalWidth).length;
      document.dispatchEvent(new KeyboardEvent("keydown", { key: "o" }));
      document.body.dataset.probe = `${loadedCount} images, ${initialPosition}, ${getPosition()}`;
    }, 5000)"""
    page_path = write_page_with_script(results_directory, script)
    dom = run_chromium(page_path, tmp_path, "--virtual-time-budget=20000", "--dump-dom")
    assert 'data-probe="8 images, 0% 100%, 0% 0%"' in dom
    assert MARKUP_NAME in map(html.unescape, re.findall(r"<h3>\d+\. (.*?)</h3>", dom))
    assert 'href="./d.tif.red.lines.gpkg">Lines<' in dom
    assert '<b class="review-status"></b>' in dom and ">null<" not in dom
    assert str(datetime.date.today()) in dom and "<title>out: results</title>" in dom
    assert "&lt;b&gt;truncated.tif" in dom and "8 done, 1 failed" in dom


def test_html_search_filters_rows_and_is_restored_from_url(results_directory, tmp_path):
    # For each query, the expected counts of completed and failed sheets
    expected = {".tif": [8, 1], "truncated": [0, 1], "ZURICH": [1, 0], "Zu\u0308rich": [1, 0]}
    script = f"""
    const searchField = document.getElementById("search");
    document.body.dataset.probe = JSON.stringify({json.dumps(list(expected))}.map((query) => {{
      searchField.value = query;
      searchField.dispatchEvent(new Event("input"));
      return [location.hash, ["h3", "li"].map((tag) => document.querySelectorAll(tag).length)];
    }}))"""
    dom = run_chromium(write_page_with_script(results_directory, script), tmp_path, "--dump-dom")
    probes = json.loads(html.unescape(re.search('data-probe="(.*?)"', dom)[1]))
    assert [row_counts for _, row_counts in probes] == list(expected.values())
    for fragment, expected_counts in probes:
        page_path = results_directory / "report.html"
        dom = run_chromium(page_path, tmp_path, "--dump-dom", fragment=fragment)
        assert [len(re.findall(r"<h3>\d", dom)), dom.count("<li>")] == expected_counts


def test_ranking_sorts_blank_pages_last(red_segmenter, tmp_path):
    write_sheets(tmp_path / "in", 4, 300)
    for seed in range(6):
        pixels = np.random.default_rng(seed).normal((214, 180, 176), 2, (300, 300, 3))
        write_raster(tmp_path / f"in/blank{seed}.tif", pixels.astype(np.uint8))
    mapsam_edge.infer(red_segmenter, tmp_path / "in", tmp_path / "out")
    assert [row["sheet"][:5] for row in read_report_rows(tmp_path / "out")[4:]] == ["blank"] * 6


def test_ranking_correlates_with_errors_on_real_sheets(data_directory, tmp_path):
    from benchmarks.ranking import compute_concordance, measure_ranking

    bundle_path = data_directory / "reference/student.mapsam"
    error_counts, blank_ranks = measure_ranking(bundle_path, ["val", "test"], tmp_path)
    assert min(blank_ranks) > 10 and compute_concordance(error_counts) >= 0.75


def test_report_lists_waiting_sheets_of_interrupted_run(red_segmenter, tmp_path):
    write_sheets(tmp_path / "in", 30, 64)
    output_directory = tmp_path / "out"
    arguments = red_segmenter, tmp_path / "in", output_directory

    def raise_interrupt(result):
        raise KeyboardInterrupt

    for options in ({}, {"overlap": 20}):  # In the second run, every sheet has a stale result.
        with pytest.raises(KeyboardInterrupt):
            mapsam_edge.infer(*arguments, on_result=raise_interrupt, **options)
        statuses = [row["status"] for row in read_report_rows(output_directory)]
        assert len(statuses) == 30 and set(statuses) == {"done", "waiting"}
        assert 'class="interrupted"' in (output_directory / "report.html").read_text("utf-8")
        mapsam_edge.infer(*arguments, **options)
        assert {row["status"] for row in read_report_rows(output_directory)} == {"done"}
        assert 'class="interrupted"' not in (output_directory / "report.html").read_text("utf-8")


def test_report_assigns_each_sheet_exactly_one_status(red_segmenter, tmp_path):
    sheet_paths, output_directory = write_sheets(tmp_path / "in", 6), tmp_path / "out"
    results = mapsam_edge.infer(red_segmenter, sheet_paths, output_directory)
    sheet_paths[0].write_bytes(b"II*\0")
    mapsam_edge.infer(red_segmenter, sheet_paths, output_directory)
    results[1].record.write_text(results[1].record.read_text()[:100])
    results[2].mask.unlink()
    write_raster(sheet_paths[3], draw_sheet(120, 120, 9)[0])
    sheet_names = [path.name for path in sheet_paths]
    expected = ["failed", "failed", "failed", "waiting", "done", "done"]
    assert read_statuses(output_directory) == list(zip(sheet_names, expected, strict=True))

    moved_directory = (tmp_path / "in").rename(tmp_path / "moved")
    (moved_directory / "0.tif").unlink()
    write_raster(moved_directory / "0.tif", draw_sheet(120, 120, 0)[0])
    mapsam_edge.infer(red_segmenter, moved_directory, output_directory)
    assert read_statuses(output_directory) == [(filename, "done") for filename in sheet_names]


def test_tile_export_writes_labels_and_keeps_edits(results_directory, red_segmenter, tmp_path):
    report = mapsam_edge.report(results_directory, tiles=tmp_path, top=4)
    pairs, samples = require_pairs(tmp_path, "train", None), load_samples(tmp_path)
    assert len(pairs) == report.tiles >= 8
    actual = np.stack([sample.foreground for sample in samples])
    predictions = [predict_image(red_segmenter.predictor, sample.pixels) for sample in samples]
    assert compute_iou(actual, np.stack(predictions)[..., 0] > 127) > 0.95
    Image.new("L", (256, 256), 7).save(pairs[0].label.path)
    assert mapsam_edge.report(results_directory, tiles=tmp_path, top=4).tiles == 0
    with Image.open(pairs[0].label.path) as image:
        assert image.getextrema() == (7, 7)


def test_tile_export_uses_one_directory_per_feature(red_segmenter, blue_bundle, tmp_path):
    sheet_paths = write_sheets(tmp_path / "in", 2, 300)
    mapsam_edge.infer([red_segmenter, blue_bundle], sheet_paths, tmp_path / "both")
    mapsam_edge.report(tmp_path / "both", tiles=tmp_path / "tiles", top=1)
    assert {path.name for path in (tmp_path / "tiles").iterdir()} in ({"red"}, {"blue"})
    for feature, engine in (("red", red_segmenter), ("blue", blue_bundle)):
        mapsam_edge.infer(engine, sheet_paths, tmp_path / feature)
        assert mapsam_edge.report(tmp_path / feature, tiles=tmp_path / "shared").tiles
    assert list((tmp_path / "shared/blue/masks").glob("*.png"))


@pytest.mark.parametrize("orientation_tag", [1, 6])
def test_tile_export_preserves_georeferencing(red_segmenter, tmp_path, orientation_tag):
    exif = Image.Exif()
    exif[274] = orientation_tag
    pixels = draw_sheet(600, 700)[0]
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    (tmp_path / "a.png.aux.xml").write_text(
        "<PAMDataset><SRS>EPSG:21781</SRS>"
        "<GeoTransform>1000,2,0,9000,0,-2</GeoTransform></PAMDataset>"
    )
    red_segmenter.segment(tmp_path / "a.png", tmp_path / "out")
    report = mapsam_edge.report(tmp_path / "out", tiles=tmp_path / "tiles")
    image_paths = list((tmp_path / "tiles/images").glob("*.png"))
    assert len(image_paths) == report.tiles > 0
    for path in image_paths:
        mask_path = tmp_path / "tiles/masks" / path.name
        with rasterio.open(path) as tile, rasterio.open(mask_path) as mask:
            assert tile.crs == mask.crs == "EPSG:21781" and tile.transform == mask.transform
            x, y = tile.xy(10, 20)
        expected = pixels[int((9000 - y) / 2), int((x - 1000) / 2)]
        np.testing.assert_array_equal(read_pixels(path)[10, 20], expected)
