"""Merging the parts of a split sheet must reproduce the vectors of the unsplit sheet."""

import sqlite3
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import rasterio.features
import shapely
from affine import Affine

import mapsam_edge
from mapsam_edge.merging.merge import NoMergeableSheetsError
from mapsam_runtime.errors import InputError
from mapsam_runtime.georef.geodesy import reproject_geometries
from tests.helpers import GEOTRANSFORM, list_files, run_cli, split_into_sheets, write_raster

SHEET_SIZE = 600


def draw_polygons(polygons):
    pixels = np.full((SHEET_SIZE, SHEET_SIZE, 3), 200, np.uint8)
    pixels[rasterio.features.rasterize(polygons, pixels.shape[:2]) > 0] = 210, 30, 30
    return pixels


def draw_roads(seed):
    """Draw two horizontal and two vertical sinusoidal roads from edge to edge."""
    rng, positions = np.random.default_rng(seed), np.linspace(-20, SHEET_SIZE + 20, 60)
    lines = []
    for mean_offset, axis_order in ((110, 1), (470, 1), (130, -1), (490, -1)):
        ordinates = mean_offset + 45 * np.sin(positions / 90 + rng.uniform(0, 6))
        lines.append(shapely.LineString(np.column_stack([positions, ordinates][::axis_order])))
    return draw_polygons(shapely.buffer(lines, 4))


def read_layer(path, layer_name):
    metadata, _, wkb, columns = pyogrio.raw.read(path, layer=layer_name)
    return shapely.from_wkb(wkb), dict(zip(metadata["fields"], columns, strict=True))


def infer_and_merge(segmenter, scan_directory, geometry_type):
    output_directory = scan_directory.with_name(f"{scan_directory.name}-results")
    options = {"vectors": geometry_type, "previews": False}
    mapsam_edge.infer(segmenter, scan_directory, output_directory, **options)
    return mapsam_edge.merge(output_directory, scan_directory.with_suffix(".gpkg"))


@pytest.fixture(scope="module", params=range(3))
def unsplit_roads(request, red_segmenter, tmp_path_factory):
    """The pixels of a sheet of roads, and the totals of its layer."""
    pixels = draw_roads(seed=request.param)
    scan_directory = split_into_sheets(pixels, tmp_path_factory.mktemp("unsplit") / "scans", 1)
    return pixels, infer_and_merge(red_segmenter, scan_directory, "lines").layers[0]


@pytest.mark.parametrize(("sheets_per_side", "overlap"), [(2, 0), (3, 0), (2, 40), (3, 25)])
def test_merge_joins_lines_without_duplicates(
    red_segmenter, tmp_path, unsplit_roads, sheets_per_side, overlap
):
    pixels, expected = unsplit_roads
    scan_directory = split_into_sheets(pixels, tmp_path / "scans", sheets_per_side, overlap)
    result = infer_and_merge(red_segmenter, scan_directory, "lines")
    (actual,) = result.layers  # Public fields: `pieces` are components, `loose_ends` are dangles.
    assert (actual.pieces, actual.loose_ends, actual.sheets) == (1, 0, sheets_per_side**2)
    assert actual.size == pytest.approx(expected.size, rel=0.01)
    assert actual.shapes == expected.shapes
    lines, fields = read_layer(result.path, "red")
    assert any(" | " in sheet_names for sheet_names in fields["sheets"])
    assert (fields["confidence"] > 0.9).all()
    assert np.median(fields["width"]) == pytest.approx(16, rel=0.2)
    node_ids = [*fields["from_node"], *fields["to_node"]]
    points = [line.coords[index] for index in (0, -1) for line in lines]
    assert len(set(zip(node_ids, points, strict=True))) == len(set(node_ids)) == len(set(points))


@pytest.mark.parametrize("overlap", [0, 30])
def test_merge_counts_line_along_border_once(red_segmenter, tmp_path, overlap):
    road = shapely.LineString([(299, 40), (299, 560)])
    pixels = draw_polygons([road.buffer(5, cap_style="flat")])
    scan_directory = split_into_sheets(pixels, tmp_path / "scans", 2, overlap)
    (actual,) = infer_and_merge(red_segmenter, scan_directory, "lines").layers
    assert actual.pieces == 1
    assert actual.size == pytest.approx(GEOTRANSFORM.a * road.length, rel=0.05)


@pytest.mark.parametrize(("sheets_per_side", "overlap"), [(2, 0), (3, 0), (3, 25)])
def test_merge_dissolves_split_polygons_but_not_neighbours(
    red_segmenter, tmp_path, sheets_per_side, overlap
):
    origins = np.arange(60, 500, 87)
    parcels = [shapely.box(x, y, x + 83, y + 83) for x in origins for y in origins]
    parcels = [shapely.affinity.rotate(parcel, 5, (320, 320)) for parcel in parcels]
    pixels = draw_polygons(parcels)
    scan_directory = split_into_sheets(pixels, tmp_path / "scans", sheets_per_side, overlap)
    result = infer_and_merge(red_segmenter, scan_directory, "polygons")
    polygons, fields = read_layer(result.path, "red")
    assert shapely.is_valid(polygons).all() and not shapely.get_num_interior_rings(polygons).any()
    assert np.count_nonzero(fields["area_m2"] > 100) == len(parcels)
    assert fields["area_m2"].sum() == pytest.approx(4 * shapely.area(parcels).sum(), rel=0.04)


def test_merge_handles_edits_mixed_crs_editions_and_ungeoreferenced_sheets(red_segmenter, tmp_path):
    pixels = draw_roads(0)
    scan_directory, output_directory = tmp_path / "scans", tmp_path / "results"
    split_into_sheets(pixels, scan_directory / "1860", 2)
    lv95_transform = Affine.translation(2e6, 1e6) @ GEOTRANSFORM
    split_into_sheets(pixels, scan_directory / "1900", 2, 0, lv95_transform, "EPSG:2056")
    write_raster(scan_directory / "no_crs.tif", pixels)
    results = mapsam_edge.infer(red_segmenter, scan_directory, output_directory, vectors="lines")
    edited_path = results[0].lines
    junction = max(read_layer(edited_path, "red")[0], key=shapely.length).interpolate(60)
    added_line = shapely.LineString(np.add(junction.coords, [[2], [60]]))
    options = {"layer": "red", "append": True, "geometry_type": "LineString", "crs": "EPSG:21781"}
    pyogrio.raw.write(edited_path, shapely.to_wkb([added_line]), [], [], **options)
    (scan_directory / "1900/11.tif").rename(scan_directory / "1900/new.tif")
    mapsam_edge.infer(red_segmenter, scan_directory, output_directory)  # new.tif gets no vectors.
    expected_files = list_files(output_directory)

    process = run_cli("merge", output_directory, "-o", tmp_path / "all.gpkg")
    assert (process.returncode, process.stderr) == (0, "")
    assert "Left out no_crs.tif: the sheet has no georeferencing" in process.stdout
    assert process.stdout.count("footprint duplicates 1860/") == 5
    assert "Connected components: 1. Dangles: 1," in process.stdout
    footprint_fields = read_layer(tmp_path / "all.gpkg", "sheet outlines")[1]
    assert footprint_fields["corrected"].tolist() == [1, 0, 0, 0]
    with pytest.raises(InputError, match="--overwrite"):
        mapsam_edge.merge(output_directory, tmp_path / "all.gpkg")

    patterns = ["1900/0*", "1860/10*", "NEW*"]
    merge_result = mapsam_edge.merge(
        output_directory, tmp_path / "mixed.gpkg", only=patterns, crs="EPSG:4326"
    )
    (totals,) = merge_result.layers
    assert (totals.pieces, totals.loose_ends, merge_result.left_out) == (1, 0, [])
    # all.gpkg is in EPSG:2056, the most common CRS.
    actual = reproject_geometries(read_layer(merge_result.path, "red")[0], "EPSG:4326", "EPSG:2056")
    expected = shapely.union_all(read_layer(tmp_path / "all.gpkg", "red")[0])
    assert expected.buffer(12).contains(actual).all()
    assert list_files(output_directory) == expected_files
    with closing(sqlite3.connect(merge_result.path)) as database:
        styled_layers = database.execute("select f_table_name from layer_styles").fetchall()
    assert sorted(styled_layers) == [("loose ends",), ("red",), ("sheet outlines",)]

    with pytest.raises(NoMergeableSheetsError) as exc_info:
        mapsam_edge.merge(output_directory, tmp_path / "none.gpkg", only="no_crs*")
    assert exc_info.value.result.unmerged_sheets == {"no_crs.tif"}


def test_merge_reports_corrupt_sheet_and_merges_others(red_segmenter, tmp_path):
    scan_directory = split_into_sheets(draw_roads(0), tmp_path / "scans", 2)
    results = mapsam_edge.infer(
        red_segmenter, scan_directory, tmp_path / "results", vectors="lines"
    )
    results[0].lines.write_bytes(b"corrupt")
    process = run_cli("merge", tmp_path / "results", "-o", tmp_path / "a.gpkg")
    assert process.returncode == 1 and "00.tif.red.lines.gpkg" in process.stderr
    assert "from 3 sheets" in process.stdout


def test_merge_writes_empty_layer_for_blank_sheets(red_segmenter, tmp_path):
    scan_directory = split_into_sheets(np.full((100, 100, 3), 200, np.uint8), tmp_path / "scans", 2)
    mapsam_edge.infer(red_segmenter, scan_directory, tmp_path / "results")
    with pytest.raises(InputError, match=r"red.*--vectors"):
        mapsam_edge.merge(tmp_path / "results", tmp_path / "a.gpkg")
    for geometry_type in ("lines", "polygons"):
        output_path = tmp_path / f"{geometry_type}.gpkg"
        result = mapsam_edge.merge(tmp_path / "results", output_path, vectors=geometry_type)
        assert result.layers[0].shapes == len(read_layer(output_path, "red")[0]) == 0


def test_merge_raises_if_no_footprint_is_finite_in_crs(red_segmenter, tmp_path):
    scan_directory = split_into_sheets(draw_roads(0), tmp_path / "scans", 1)
    mapsam_edge.infer(red_segmenter, scan_directory, tmp_path / "results", vectors="lines")
    antipodal_crs = "+proj=ortho +lat_0=-47 +lon_0=-172 +datum=WGS84"
    with pytest.raises(InputError, match=r"red.*--crs"):
        mapsam_edge.merge(tmp_path / "results", tmp_path / "a.gpkg", crs=antipodal_crs)
    assert not (tmp_path / "a.gpkg").exists()
