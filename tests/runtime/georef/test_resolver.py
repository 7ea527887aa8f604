import pytest
import rasterio
from affine import Affine
from PIL import Image
from rasterio.crs import CRS

from mapsam_edge import infer
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.factory import open_sheet
from tests.helpers import draw_sheet, get_statuses, write_raster

PIXELS = draw_sheet(320, 320)[0]
TRANSFORM = Affine(7, 0, 600_000, 0, -7, 200_000)
WORLD_FILE = "7\n0\n0\n-7\n600003.5\n199996.5\n"
WINDOWS_WORLD_FILE = "\ufeff" + WORLD_FILE.replace(".", ",").replace("\n", "\r\n")
PRJ = CRS.from_epsg(21781).to_wkt(version="WKT1_ESRI")
CORNERS = [(0, 0), (320, 0), (320, 320), (0, 320)]


def format_qgis_points(header):
    rows = ["{},{},{},{},1".format(*TRANSFORM @ (x, y), x, -y) for x, y in CORNERS]
    disabled_row = "1,2,3,-4,0"
    return "\n".join([header, *rows, disabled_row])


QGIS_POINTS = format_qgis_points(
    f"#CRS: {CRS.from_epsg(21781).to_wkt()}\nmapX,mapY,sourceX,sourceY,enable"
)


def write_scan(directory, scan_name, sidecars):
    Image.fromarray(PIXELS).save(directory / scan_name)
    for sidecar_name, content in sidecars.items():
        content_bytes = content if isinstance(content, bytes) else content.encode()
        (directory / sidecar_name).write_bytes(content_bytes)
    return directory / scan_name


@pytest.mark.parametrize(
    ("scan_name", "sidecars"),
    [
        ("a.jpg", {"a.jgw": WORLD_FILE, "a.prj": PRJ}),
        ("a.tif", {"a.tfwx": WORLD_FILE, "a.prj": PRJ}),
        ("A.TIF", {"a.Tfw": WORLD_FILE, "a.PRJ": PRJ}),
        ("a.png", {"a.wld": WINDOWS_WORLD_FILE, "a.prj": PRJ}),
        ("a.jpg", {"a.jpg.points": QGIS_POINTS}),
        ("a.jpg", {"a.points": format_qgis_points("mapX,mapY,pixelX,pixelY,enable"), "a.prj": PRJ}),
    ],
)
def test_sidecars_added_after_inference_georeference_mask(
    red_segmenter, tmp_path, scan_name, sidecars
):
    red_segmenter.segment(write_scan(tmp_path, scan_name, {}), tmp_path / "out")
    result = red_segmenter.segment(write_scan(tmp_path, scan_name, sidecars), tmp_path / "out")
    with rasterio.open(result.mask) as mask:
        assert mask.crs.to_epsg() == 21781
        assert mask.transform.almost_equals(TRANSFORM, 1e-4)
    assert result.notes is None  # The public field of warnings


def test_world_file_with_byte_order_mark_keeps_rotation(tmp_path):
    scan_path = write_scan(tmp_path, "a.jpg", {"a.jgw": "\ufeff7\n1\n1\n-7\n4\n-3\n"})
    assert open_sheet(scan_path).georeferencing.transform == Affine(7, 1, 0, 1, -7, 0)


@pytest.mark.parametrize(
    ("sidecars", "expected_name", "expected_reason"),
    [
        ({"a.jgw": WORLD_FILE.encode("utf-16")}, "a.jgw", "UTF-8"),
        ({"a.jgw": WORLD_FILE[:-9]}, "a.jgw", "5 values"),
        ({"a.jgw": WORLD_FILE, "a.prj": "invalid"}, "a.prj", "coordinate system"),
        ({"a.jpg.points": "x,y\n1,2"}, "a.jpg.points", "mapX"),
        ({"a.points": QGIS_POINTS.replace(",320,", ",640,")}, "a.points", "outside the scan"),
    ],
)
def test_invalid_sidecar_raises_sheet_error_with_its_path(
    red_segmenter, tmp_path, sidecars, expected_name, expected_reason
):
    with pytest.raises(SheetError, match=expected_reason) as exc_info:
        red_segmenter.segment(write_scan(tmp_path, "a.jpg", sidecars), tmp_path / "out")
    assert exc_info.value.path == str(tmp_path / expected_name)


@pytest.mark.parametrize(
    ("sidecar_name", "content"),
    [
        ("a.map", "OziExplorer"),
        ("a.tfw", WORLD_FILE.replace("600", "700")),
        ("a.tif.points", QGIS_POINTS),
        ("a.tab", "?"),
    ],
)
def test_unused_sidecar_is_named_in_warning(red_segmenter, tmp_path, sidecar_name, content):
    sheet_path = write_raster(tmp_path / "a.tif", PIXELS, crs="EPSG:21781", transform=TRANSFORM)
    red_segmenter.segment(sheet_path, tmp_path / "out")
    (tmp_path / sidecar_name).write_text(content)
    result = red_segmenter.segment(sheet_path, tmp_path / "out")
    assert result.status == "skipped"
    assert result.notes[0].startswith(f"{sidecar_name} was not used")


def test_arcgis_adjustment_corrects_embedded_transform(tmp_path):
    embedded_transform = TRANSFORM @ Affine.translation(50, 50)
    sheet_path = write_raster(
        tmp_path / "a.tif", PIXELS, crs="EPSG:21781", transform=embedded_transform
    )
    source_xml, target_xml = (
        "".join(f"<Double>{value}</Double>" for corner in CORNERS for value in transform @ corner)
        for transform in (embedded_transform, TRANSFORM)
    )
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><Metadata domain="xml:ESRI" format="xml"><GeodataXform><PolynomialOrder>1'
        f"</PolynomialOrder><SourceGCPs>{source_xml}</SourceGCPs><TargetGCPs>{target_xml}</TargetGCPs>"
        "</GeodataXform></Metadata></PAMDataset>"
    )
    assert open_sheet(sheet_path).georeferencing.affine.almost_equals(TRANSFORM, 1e-4)


def test_crs_option_replaces_only_missing_or_invalid_crs(red_segmenter, tmp_path):
    write_scan(tmp_path, "a.png", {"a.pgw": WORLD_FILE})
    write_raster(tmp_path / "b.tif", PIXELS, crs="EPSG:4326", transform=TRANSFORM)
    write_raster(tmp_path / "c.tif", PIXELS, crs="EPSG:2056", transform=TRANSFORM)
    no_crs_result, invalid_crs_result, _ = infer(red_segmenter, tmp_path, tmp_path / "out")
    assert "--crs" in no_crs_result.notes[0]
    assert "600000, 200000" in invalid_crs_result.error and "--crs" in invalid_crs_result.error
    results = infer(red_segmenter, tmp_path, tmp_path / "out", crs="EPSG:21781")
    assert get_statuses(results) == ["done", "done", "skipped"]
    actual = [open_sheet(result.mask).georeferencing.crs.to_epsg() for result in results]
    assert actual == [21781, 21781, 2056]
