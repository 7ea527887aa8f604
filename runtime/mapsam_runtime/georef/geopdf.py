"""A PDF page's georeferencing: ISO 32000's /VP, or the older /LGIDict of TerraGo and the USGS."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pypdf
import pyproj
from affine import Affine
from rasterio.crs import CRS

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import describe_cause
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.georef.resolver import GeoreferencingResult
from mapsam_runtime.georef.transforms import apply_affine

# EPSG codes by the prefix of the /LGIDict datum code; its suffix identifies a local datum shift.
_DATUMS = {"WGE": 4326, "WE": 4326, "WD": 4322, "NAR": 4269, "NAS": 4267, "EUR": 4230, "OGB": 4277}
_PROJECTIONS = {"TC": "tmerc", "LE": "lcc", "MC": "merc", "PH": "poly", "AC": "aea", "CS": "cass"}
_PROJ_PARAMETERS = {
    "/OriginLatitude": "lat_0",
    "/CentralMeridian": "lon_0",
    "/ScaleFactor": "k_0",
    "/StandardParallelOne": "lat_1",
    "/StandardParallelTwo": "lat_2",
}
_METRES_PER_UNIT = {"M": 1.0, "FT": 0.3048, "USSF": 1200 / 3937}


@dataclass(frozen=True)
class _Viewport:
    """One map on the page. `neatline` and `page_coordinates` are in PDF points."""

    neatline: Array
    page_coordinates: Array
    map_coordinates: Array
    crs: CRS | None


def read_page_georeferencing(path: Path, page: int, to_pixels: Affine) -> GeoreferencingResult:
    """Use the largest map on `page` (from 1); with 2 or more maps, set `outline` too."""
    try:
        with path.open("rb") as file, configure_gdal():
            viewports = _read_viewports(pypdf.PdfReader(file).pages[page - 1])
    except Exception as error:  # PDFium has opened the file, so its pixels are still readable.
        warning = f"The georeferencing, if any, could not be read ({describe_cause(error)})"
        return GeoreferencingResult(Georeferencing(), warnings=[warning])
    if not viewports:
        return GeoreferencingResult(Georeferencing())
    viewport = max(viewports, key=lambda entry: float(np.ptp(entry.neatline, axis=0).prod()))
    pixel_coordinates = apply_affine(to_pixels, viewport.page_coordinates)
    control_points = np.column_stack([pixel_coordinates, viewport.map_coordinates])
    result = GeoreferencingResult(Georeferencing(viewport.crs, None, control_points, "order1"))
    if len(viewports) > 1:
        result.outline = apply_affine(to_pixels, viewport.neatline)
        result.warnings.append(f"Only the largest of {len(viewports)} maps was processed")
    return result


def _read_viewports(page: Any) -> list[_Viewport]:
    entries = _get_dictionaries(page, "/VP")
    if entries := [entry for entry in entries if "/GPTS" in _get_entry(entry, "/Measure", {})]:
        return [_parse_iso_viewport(entry) for entry in entries]
    return [_parse_lgi_viewport(entry, page) for entry in _get_dictionaries(page, "/LGIDict")]


def _parse_iso_viewport(entry: Any) -> _Viewport:
    measure, unit_square = entry["/Measure"], [0, 0, 0, 1, 1, 1, 1, 0]
    origin, opposite_corner = _parse_points(entry["/BBox"])
    neatline, page_coordinates = (
        origin + _parse_points(_get_entry(measure, key, unit_square)) * (opposite_corner - origin)
        for key in ("/Bounds", "/LPTS")
    )
    gcs = measure["/GCS"]
    crs = CRS.from_epsg(int(gcs["/EPSG"])) if "/EPSG" in gcs else CRS.from_wkt(str(gcs["/WKT"]))
    latitudes, longitudes = _parse_points(measure["/GPTS"]).T
    target_crs = pyproj.CRS(crs.to_wkt())
    transformer = pyproj.Transformer.from_crs(target_crs.geodetic_crs, target_crs, always_xy=True)
    map_coordinates = np.column_stack(transformer.transform(longitudes, latitudes))
    if not np.isfinite(map_coordinates).all():
        raise ValueError("the /GPTS corners are outside the domain of the CRS")
    return _Viewport(neatline, page_coordinates, map_coordinates, crs)


def _parse_lgi_viewport(entry: Any, page: Any) -> _Viewport:
    neatline = _parse_points(_get_entry(entry, "/Neatline", page.mediabox))
    if len(neatline) == 2:  # Two corners of a rectangle
        (left, bottom), (right, top) = neatline
        neatline = np.array([(left, bottom), (left, top), (right, top), (right, bottom)])
    crs = _parse_lgi_crs(entry["/Projection"])
    if "/CTM" in entry:
        a, b, c, d, x, y = _parse_points(entry["/CTM"]).ravel()
        return _Viewport(neatline, neatline, apply_affine(Affine(a, c, x, b, d, y), neatline), crs)
    rows = np.array([_parse_points(row.get_object()).ravel() for row in entry["/Registration"]])
    return _Viewport(neatline, rows[:, :2], rows[:, 2:4], crs)


def _parse_lgi_crs(projection: Any) -> CRS | None:
    if "/WKT" in projection:
        return CRS.from_wkt(str(projection["/WKT"]))
    datum, projection_type = str(projection["/Datum"]), str(projection["/ProjectionType"])
    epsg_code = next((code for prefix, code in _DATUMS.items() if datum.startswith(prefix)), None)
    metres_per_unit = _METRES_PER_UNIT.get(str(_get_entry(projection, "/Units", "M")).upper())
    if epsg_code and projection_type == "GEOGRAPHIC":
        return CRS.from_epsg(epsg_code)
    if not epsg_code or not metres_per_unit or projection_type not in ("UT", *_PROJECTIONS):
        return None
    if projection_type == "UT":
        is_south = str(_get_entry(projection, "/Hemisphere", "N")).upper().startswith("S")
        proj_string = f"+proj=utm +zone={int(float(projection['/Zone']))}" + " +south" * is_south
    else:
        proj_string = f"+proj={_PROJECTIONS[projection_type]}"
        for key, proj_key in _PROJ_PARAMETERS.items():
            proj_string += f" +{proj_key}={float(projection[key])}" if key in projection else ""
        for key, proj_key in (("/FalseEasting", "x_0"), ("/FalseNorthing", "y_0")):
            proj_string += f" +{proj_key}={float(_get_entry(projection, key, 0)) * metres_per_unit}"
    crs = pyproj.CRS(f"{proj_string} +to_meter={metres_per_unit}")
    crs_with_datum = pyproj.crs.ProjectedCRS(
        crs.coordinate_operation, "From a GeoPDF", crs.coordinate_system, pyproj.CRS(epsg_code)
    )
    return CRS.from_wkt(crs_with_datum.to_wkt())


def _get_entry(dictionary: Any, key: str, default: Any) -> Any:
    """pypdf resolves an indirect reference only for `[]`, not for `get`."""
    return dictionary[key] if key in dictionary else default


def _get_dictionaries(page: Any, key: str) -> list[Any]:
    entry = _get_entry(page, key, [])
    return [item.get_object() for item in entry] if isinstance(entry, list) else [entry]


def _parse_points(items: Any) -> Array:
    """Return (N, 2) floats. /LGIDict stores numbers as strings to preserve their precision."""
    numbers = [item.get_object() if hasattr(item, "get_object") else item for item in items]
    return np.array([float(number) for number in numbers]).reshape(-1, 2)
