"""Parse IIIF Georeference Annotations (Allmaps). Invalid input raises `ValueError`."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
from rasterio.crs import CRS

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import hash_json
from mapsam_runtime.georef.georeferencing import Georeferencing, get_image_corners
from mapsam_runtime.georef.transforms import Shape

_FIT_METHODS = {
    "polynomial": "order1",
    "polynomial1": "order1",
    "polynomial2": "order2",
    "polynomial3": "order3",
    "thinPlateSpline": "spline",
    "helmert": "helmert",
    "projective": "projective",
}
_ALLMAPS_CRS = "EPSG:3857"  # Allmaps fits in Web Mercator, unless `resourceCrs` is set.


@dataclass(frozen=True, eq=False)
class GeoreferencedMap:
    """One map on an image. Pixel coordinates refer to an image of `image_size`, if set."""

    map_key: str  # Unique among the maps on the image
    target: Any  # The annotation's `target`, unparsed
    image_size: tuple[float, float] | None  # Width, height
    outline: Array | None
    control_points: Array  # (N, 4): column, row, longitude, latitude
    fit_method: str
    crs: str

    @property
    def sha256(self) -> str:
        outline = None if self.outline is None else self.outline.tolist()
        points = self.control_points.tolist()
        return hash_json([self.image_size, outline, points, self.fit_method, self.crs])

    def fit_to_image(self, shape: Shape, display_name: str) -> tuple[Georeferencing, Array | None]:
        """Return the georeferencing and the outline, scaled from `image_size` to `shape`."""
        import pyproj

        factors = np.ones(2) if self.image_size is None else np.divide(shape[::-1], self.image_size)
        if abs(factors[0] / factors[1] - 1) > 0.02:
            raise SheetError(
                "the annotation is for an image with a different aspect ratio than "
                f"{shape[1]} x {shape[0]} px; georeference this image.",
                path=display_name,
            )
        longitudes = np.unwrap(self.control_points[:, 2], period=360)  # Across the antimeridian
        transformer = pyproj.Transformer.from_crs(4326, self.crs, always_xy=True, force_over=True)
        coordinates = transformer.transform(longitudes, self.control_points[:, 3])
        points = np.column_stack([self.control_points[:, :2] * factors, *coordinates])
        if not np.isfinite(points).all():
            message = "a control point is outside the domain of the CRS; correct the annotation."
            raise SheetError(message, path=display_name)
        outline = None if self.outline is None else self.outline * factors
        return Georeferencing(CRS.from_user_input(self.crs), None, points, self.fit_method), outline


def is_georeference_annotation(annotation: Any) -> bool:
    if not isinstance(annotation, dict):
        return False
    body = annotation.get("body")
    has_points = isinstance(body, dict) and body.get("type") == "FeatureCollection"
    return "georeferencing" in str(annotation.get("motivation")) or has_points


def list_annotations(document: Any) -> list[Any]:
    """Accept an Annotation or an AnnotationPage. Duplicate ids are replaced with None."""
    items = document.get("items", [document]) if isinstance(document, dict) else None
    if not isinstance(items, list) or not items:
        raise ValueError("the document contains no annotation")
    ids = [str(item.get("id")) if isinstance(item, dict) else None for item in items]
    duplicate_ids = {item_id for item_id, count in Counter(ids).items() if count > 1} - {None}
    pairs = zip(items, ids, strict=True)
    return [item | {"id": None} if item_id in duplicate_ids else item for item, item_id in pairs]


def parse_maps(document: Any) -> list[GeoreferencedMap]:
    return [parse_map(annotation) for annotation in list_annotations(document)]


def parse_map(annotation: Any) -> GeoreferencedMap:
    if not is_georeference_annotation(annotation):
        raise ValueError("the item is not a Georeference Annotation")
    target, body = annotation.get("target"), annotation.get("body")
    if not target or not isinstance(body, dict):
        raise ValueError("the annotation has no target or no body")
    image_size, outline = _parse_selector(target) if isinstance(target, dict) else (None, None)
    map_key = hash_json(annotation.get("id") or (None if outline is None else outline.tolist()))[:6]
    points, fit_method, crs = _parse_control_points(body), _parse_method(body), _parse_crs(body)
    return GeoreferencedMap(map_key, target, image_size, outline, points, fit_method, crs)


def _parse_control_points(body: dict[str, Any]) -> Array:
    rows = []
    try:
        for feature in body["features"]:
            properties = feature["properties"]
            column, row = properties.get("resourceCoords") or properties["pixelCoords"]
            longitude, latitude, *_ = feature["geometry"]["coordinates"]
            rows.append([float(column), float(row), float(longitude), float(latitude)])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"control point {len(rows) + 1} lacks pixel or map coordinates") from error
    points = np.array(rows).reshape(-1, 4)
    if not len(points):
        raise ValueError("the annotation has no control points")
    if not np.isfinite(points).all() or np.abs(points[:, 3]).max() > 90:
        raise ValueError("the control points are not in degrees")
    return points


def _parse_method(body: dict[str, Any]) -> str:
    transformation = body.get("transformation") or {"type": "polynomial"}
    try:
        type_name = transformation["type"]
        if type_name == "polynomial":
            type_name += str(transformation.get("options", {}).get("order", 1))
        return _FIT_METHODS[type_name]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the transformation {transformation!s:.60} is not supported") from error


def _parse_crs(body: dict[str, Any]) -> str:
    resource_crs = body.get("resourceCrs") or {"definition": _ALLMAPS_CRS}
    definition = resource_crs.get("definition") if isinstance(resource_crs, dict) else None
    # GDAL would also accept a URL or a file name as `definition`, and open it.
    if not isinstance(definition, str) or not re.match(r"EPSG:\d+$|\+\w+=|[A-Z]+\[", definition):
        raise ValueError("resourceCrs has no definition as an EPSG code, PROJ string or WKT")
    return str(CRS.from_user_input(definition).to_wkt())


def _parse_selector(target: dict[str, Any]) -> tuple[tuple[float, float] | None, Array | None]:
    source, selector = target.get("source"), target.get("selector")
    attributes = source if isinstance(source, dict) else target
    try:
        svg = None if selector is None else ElementTree.fromstring(selector["value"])
        if svg is not None and "width" not in attributes:
            attributes = dict(svg.attrib)
        has_size = "width" in attributes and "height" in attributes
        image_size = (float(attributes["width"]), float(attributes["height"])) if has_size else None
        outline = None if svg is None else _parse_outline(svg)
    except (KeyError, TypeError, ValueError, IndexError, ElementTree.ParseError) as error:
        raise ValueError("the map's outline is not an SVG polygon of 3 or more points") from error
    if image_size and not min(image_size) > 0:
        raise ValueError(f"the image size {image_size} is not positive")
    return image_size, outline


def _parse_outline(svg: ElementTree.Element) -> Array:
    (element,) = svg
    if element.tag.endswith("rect"):
        origin = float(element.get("x", 0)), float(element.get("y", 0))
        shape = round(float(element.attrib["height"])), round(float(element.attrib["width"]))
        return get_image_corners(shape) + origin
    outline = np.array(element.attrib["points"].replace(",", " ").split(), float).reshape(-1, 2)
    if len(outline) < 3 or not np.isfinite(outline).all():
        raise ValueError
    return outline
