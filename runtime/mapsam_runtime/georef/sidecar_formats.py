"""Readers for georeferencing sidecars. Each raises `ValueError` with the reason."""

import csv
import dataclasses
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.georef.transforms import POLYNOMIAL_ORDERS, Shape

MAX_FILE_BYTES = 50_000_000


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES // 10**6} MB")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("the file is not UTF-8 text")
    return text


def _parse_number(text: str) -> float:
    """Accept a decimal point or a decimal comma, which some programs write."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text[:30]!r} is not a number")
    return number


def read_world_file(path: Path) -> Georeferencing:
    tokens = read_text(path).replace("\x1a", "").split()  # 0x1A is the DOS end-of-file marker.
    if len(tokens) != 6:
        raise ValueError(f"expected 6 numbers, one per line; got {len(tokens)} values")
    a, d, b, e, x, y = map(_parse_number, tokens)
    centre_transform = Affine(a, b, x, d, e, y)  # A world file refers to pixel centres.
    if centre_transform.is_degenerate:
        raise ValueError("the pixel size is 0")
    return Georeferencing(None, centre_transform @ Affine.translation(-0.5, -0.5))


def read_prj(path: Path) -> CRS:
    text = read_text(path).strip()
    if "[" not in text:
        raise ValueError("the file contains no coordinate system in well-known text")
    return _parse_wkt(text)


def _parse_wkt(text: str) -> CRS:
    """Add the EPSG code, which Esri WKT lacks and a GIS needs to look up the datum shift."""
    crs = CRS.from_wkt(text)
    epsg_code = None if "TOWGS84" in text else crs.to_epsg()
    return CRS.from_epsg(epsg_code) if epsg_code else crs


def read_qgis_points(path: Path, shape: Shape) -> Georeferencing:
    """Read control points from the QGIS georeferencer, whose sourceY is the negated row."""
    text = read_text(path)
    crs_match = re.search(r"^#CRS:[^\S\n]*(\S.*)", text, re.MULTILINE)
    lines = [line for line in text.splitlines() if line.strip(" ,;\t") and not line.startswith("#")]
    if not lines:
        raise ValueError("the file is empty")
    delimiter = max(",;\t", key=lines[0].count)
    header, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    columns = [name.strip().lower().replace("pixel", "source") for name in header]
    required_columns = ("sourcex", "sourcey", "mapx", "mapy")
    if not set(required_columns) <= set(columns):
        raise ValueError("the header must contain mapX, mapY, sourceX and sourceY")
    points = []
    for row in rows:
        # In comma-delimited text, a quoted comma may be a thousands or a decimal separator.
        if len(row) != len(columns) or (delimiter == "," and "," in "".join(row)):
            raise ValueError(f"the row {delimiter.join(row)[:40]!r} does not match the header")
        value_by_column = {name: value.strip() for name, value in zip(columns, row, strict=True)}
        if _parse_number(value_by_column.get("enable", "1")):
            points.append([_parse_number(value_by_column[name]) for name in required_columns])
    if not points:
        raise ValueError("no control point is enabled")
    control_points = np.array(points) * (1, -1, 1, 1)
    if np.abs(control_points[:, :2] / shape[::-1] - 0.5).max() > 0.55:
        raise ValueError("the control points are outside the scan; they refer to another image")
    crs = CRS.from_wkt(crs_match[1].strip()) if crs_match else None
    return Georeferencing(crs, None, control_points)


def read_arcgis_adjustment(path: Path, georeferencing: Georeferencing) -> Georeferencing | None:
    """Apply the correction that ArcGIS stores in .aux.xml to `georeferencing`."""
    try:
        root = ElementTree.fromstring(read_text(path))
    except ElementTree.ParseError as error:
        raise ValueError(f"the file is not XML: {error}") from error
    adjustment = root.find(".//GeodataXform")
    if adjustment is None or root.find("GeoTransform") is not None:
        return None
    source_points, target_points = (
        np.reshape([_parse_number(node.text or "") for node in adjustment.iterfind(query)], (-1, 2))
        for query in ("SourceGCPs/*", "TargetGCPs/*")
    )
    if not len(source_points):
        return None
    fit_method = f"order{adjustment.findtext('PolynomialOrder')}"
    if fit_method not in POLYNOMIAL_ORDERS:
        fit_method = "spline" if "Spline" in " ".join(adjustment.attrib.values()) else ""
    if georeferencing.control_points is not None:  # GDAL reads these, but not the fit method.
        return dataclasses.replace(georeferencing, method=fit_method or None)
    if georeferencing.transform is None:
        raise ValueError("the control points are in units that the scan does not declare")
    wkt = adjustment.findtext("SpatialReference/WKT")
    points = np.column_stack([georeferencing.to_pixels(source_points), target_points])
    crs = _parse_wkt(wkt) if wkt else georeferencing.crs
    return Georeferencing(crs, None, points, fit_method or None)
