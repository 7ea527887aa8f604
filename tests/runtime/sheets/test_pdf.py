import io

import numpy as np
import pypdf
import pyproj
import pytest
import rasterio.shutil
from affine import Affine
from PIL import Image
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, TextStringObject

from mapsam_edge import infer
from mapsam_runtime.georef.georeferencing import get_image_corners
from mapsam_runtime.sheets import pdf
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.file_source import CorruptImageError
from mapsam_runtime.sheets.header import UnsupportedFormatError
from tests.helpers import compute_iou, draw_sheet, read_mask, read_pixels, write_raster

PIXELS, FOREGROUND_MASK = draw_sheet(701, 533)
GEOPDF_PPI = 150
TRANSFORMS = {
    "EPSG:32632": Affine(5, 0, 400_000, 0, -5, 5_200_000),
    "EPSG:26712": Affine(5, 1, 400_000, 1, -5, 4_000_000),
    "EPSG:4326": Affine(1e-4, 0, 7, 0, -1e-4, 47),
}
LGI_PROJECTIONS = {
    "EPSG:32632": {"ProjectionType": "UT", "Zone": 32, "Hemisphere": "N", "Datum": "WGE"},
    "EPSG:26712": {"ProjectionType": "UT", "Zone": 12, "Hemisphere": "N", "Datum": "NAS"},
    "EPSG:4326": {"ProjectionType": "GEOGRAPHIC", "Datum": "WGE"},
}


def write_pdf(path, profile=None, **options):
    """GDAL's writer is lossless, and shares no code with the reader under test."""
    raster_path = write_raster(path.with_suffix(".tif"), PIXELS, **profile or {})
    rasterio.shutil.copy(raster_path, path, driver="PDF", **options)
    return path


def modify_pdf(path, modify_writer):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(path.read_bytes()))
    modify_writer(writer)
    writer.write(path)
    return path


def to_pdf_object(value):
    """/LGIDict stores numbers as strings."""
    if isinstance(value, dict):
        return DictionaryObject({NameObject(f"/{key}"): to_pdf_object(value[key]) for key in value})
    if isinstance(value, list | tuple):
        return ArrayObject(map(to_pdf_object, value))
    return NameObject(value) if value == "/LGIDict" else TextStringObject(str(value))


def write_geopdf(path, encoding, crs):
    """GDAL writes ISO 32000. From version 3.12 it cannot write OGC best practice (/LGIDict)."""
    if encoding == "ISO32000":
        profile = {"crs": crs, "transform": TRANSFORMS[crs]}
        return write_pdf(path, profile, geo_encoding=encoding, dpi=GEOPDF_PPI, margin=0)
    pixels_per_point = GEOPDF_PPI / 72
    points_to_pixels = Affine(pixels_per_point, 0, 0, 0, -pixels_per_point, len(PIXELS))
    points_to_map = TRANSFORMS[crs] @ points_to_pixels
    corners = [~points_to_pixels @ tuple(xy) for xy in get_image_corners(PIXELS.shape[:2]).tolist()]
    entry = {"Type": "/LGIDict", "Version": "2.1", "Projection": LGI_PROJECTIONS[crs]}
    entry["Neatline"] = np.ravel(corners).tolist()
    if encoding == "OGC_BP matrix":
        entry["CTM"] = np.ravel(points_to_map.column_vectors).tolist()
    else:
        entry["Registration"] = [(*corner, *points_to_map @ corner) for corner in corners]
    page_entries = to_pdf_object({"LGIDict": entry})
    write_pdf(path, dpi=GEOPDF_PPI, margin=0)
    return modify_pdf(path, lambda writer: writer.pages[0].update(page_entries))


@pytest.mark.parametrize("options", [{}, {"tiled": True, "blockxsize": 256, "blockysize": 256}])
@pytest.mark.parametrize("ppi", [72, 300])
def test_pdf_page_has_exact_pixels_of_its_scan(tmp_path, monkeypatch, options, ppi):
    monkeypatch.setattr(pdf, "_PIXELS_PER_RENDER", 100_000)
    path = write_pdf(tmp_path / "a.pdf", dpi=ppi, **options)
    np.testing.assert_array_equal(read_pixels(path), PIXELS)
    assert open_sheet(path).ppi == pytest.approx((ppi, ppi), rel=0.001)


def test_pdf_pages_are_separate_resumable_sheets(red_segmenter, tmp_path):
    images = [Image.fromarray(PIXELS), Image.fromarray(PIXELS[:300])]
    images[0].save(tmp_path / "a.pdf", save_all=True, append_images=images[1:], resolution=300)
    modify_pdf(tmp_path / "a.pdf", lambda writer: writer.add_blank_page(72, 144))
    for expected_status in ("done", "skipped"):
        results = infer(red_segmenter, tmp_path, tmp_path / "out")
        actual = [(result.page, result.status) for result in results]
        assert actual == [(1, expected_status), (2, expected_status), (3, expected_status)]
    assert compute_iou(read_mask(results[1].mask), FOREGROUND_MASK[:300]) > 0.85
    assert read_mask(results[2].mask).shape == (600, 300)
    assert "300 ppi" in results[2].notes[0]  # `notes` is the public field of warnings.


@pytest.mark.parametrize("encoding", ["ISO32000", "OGC_BP matrix", "OGC_BP control points"])
@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("crs", TRANSFORMS)
def test_geopdf_keeps_source_georeferencing(tmp_path, encoding, rotation, crs):
    path = write_geopdf(tmp_path / "a.pdf", encoding, crs)
    page = pypdf.PdfReader(path).pages[0]
    assert {"/VP", "/LGIDict"} & set(page) == {"/VP" if encoding == "ISO32000" else "/LGIDict"}
    sheet = open_sheet(modify_pdf(path, lambda writer: writer.pages[0].rotate(rotation)))
    georeferencing = sheet.georeferencing
    transformer = pyproj.Transformer.from_crs(georeferencing.crs.to_wkt(), crs, always_xy=True)
    map_corners = transformer.transform(*georeferencing.to_map(get_image_corners(sheet.shape)).T)
    actual = np.column_stack(~TRANSFORMS[crs] @ map_corners)
    expected = np.roll(get_image_corners(FOREGROUND_MASK.shape), rotation // 90, axis=0)
    np.testing.assert_allclose(actual, expected, atol=0.5)


def test_usgs_geopdf_has_expected_georeferencing(data_directory):
    sheet = open_sheet(data_directory / "pdf/topo-scan.pdf")
    assert sheet.shape == (1708, 1389)
    assert sheet.ppi == pytest.approx((300, 300), rel=0.001)
    crs = pyproj.CRS(sheet.georeferencing.crs.to_wkt())
    assert "1927" in crs.datum.name
    corner = sheet.georeferencing.to_map(np.zeros((1, 2)))[0]
    assert corner == pytest.approx([2862.84, 3981876.6], abs=0.1)
    transformer = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    assert transformer.transform(*corner) == pytest.approx((-112.156, 35.970), abs=0.002)


@pytest.mark.parametrize("defect", ["encrypted", "truncated", "corrupt image"])
def test_unreadable_pdf_raises_error_with_path(red_segmenter, tmp_path, defect, capfd):
    path = write_pdf(tmp_path / "a.pdf")
    content = path.read_bytes()
    if defect == "encrypted":
        modify_pdf(path, lambda writer: writer.encrypt("secret"))
    elif defect == "truncated":
        path.write_bytes(content[:-9000])
    else:
        path.write_bytes(content[:50_000] + bytes(9000) + content[59_000:])
    expected_error = UnsupportedFormatError if defect == "encrypted" else CorruptImageError
    with pytest.raises(expected_error) as exc_info:
        red_segmenter.segment(path, tmp_path / "out")
    assert exc_info.value.path == str(path)
    assert not capfd.readouterr().err
