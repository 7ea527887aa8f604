"""Vectorise probabilities, transform the geometries to map coordinates and write a layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import assert_never

import numpy as np
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.georef.geodesy import get_geodesic_size, get_planar_size, reproject_geometries
from mapsam_runtime.georef.georeferencing import Georeferencing
from mapsam_runtime.georef.transforms import Shape
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.layer_file import append_geometries, write_via_local_file
from mapsam_runtime.vectors.lines import LINE_FIELDS, vectorise_lines
from mapsam_runtime.vectors.polygons import vectorise_polygons
from mapsam_runtime.vectors.strips import StripReader
from mapsam_runtime.vectors.types import OGR_GEOMETRY_TYPES, GeometryBatch, VectorisationRequest

_MAX_SEGMENT_LENGTH = 64  # Pixels; longer edges are densified before a nonlinear transform.


@dataclass(frozen=True)
class LayerDefinition:
    request: VectorisationRequest
    georeferencing: Georeferencing
    has_confidence: bool  # False if the probabilities are only the binary mask

    @property
    def size_field(self) -> str:
        match self.request.geometry_type:
            case GeometryType.LINES:
                return "length_m" if self.georeferencing.crs else "length_px"
            case GeometryType.POLYGONS:
                return "area_m2" if self.georeferencing.crs else "area_px"


def generate_batches(reader: StripReader, request: VectorisationRequest) -> Iterator[GeometryBatch]:
    match request.geometry_type:
        case GeometryType.LINES:
            return vectorise_lines(reader, request.geometry_stats, request.postprocessing)
        case GeometryType.POLYGONS:
            return vectorise_polygons(reader, request.geometry_stats, request.postprocessing)
    assert_never(request.geometry_type)


def join_batches(batches: Iterable[GeometryBatch], geometry_type: GeometryType) -> GeometryBatch:
    dtypes = LINE_FIELDS if geometry_type == GeometryType.LINES else {}
    empty_fields: dict[str, Array] = {key: np.empty(0, dtype) for key, dtype in dtypes.items()}
    batches = [GeometryBatch(np.empty(0, object), np.empty(0), empty_fields), *batches]
    return GeometryBatch(
        np.concatenate([batch.geometries for batch in batches]),
        np.concatenate([batch.confidence for batch in batches]),
        {key: np.concatenate([batch.fields[key] for batch in batches]) for key in dtypes},
    )


def vectorise_array(
    probabilities_uint8: Array,
    geometry_type: GeometryType,
    geometry_stats: GeometryStats | None,
    postprocessing: Postprocessing,
) -> GeometryBatch:
    """Vectorise an in-memory (H, W) array as `infer` vectorises a sheet."""
    reader = StripReader(probabilities_uint8.shape, [probabilities_uint8])
    request = VectorisationRequest("", "", geometry_type, geometry_stats, postprocessing)
    return join_batches(generate_batches(reader, request), geometry_type)


def write_layer(path: Path, layer: LayerDefinition, reader: StripReader) -> Array:
    """Create a GeoPackage or GeoJSON, by the suffix of `path`. Return the lengths or areas."""
    batches, geometry_type = generate_batches(reader, layer.request), layer.request.geometry_type
    if path.suffix == ".geojson":  # Each append to GeoJSON would parse the whole file again.
        batches = iter([join_batches(batches, geometry_type)])
    empty_batch = join_batches([], geometry_type)
    with write_via_local_file(path) as local_path:
        sizes = [_append_batch(local_path, layer, batch, reader.shape) for batch in batches]
        sizes = sizes or [_append_batch(local_path, layer, empty_batch, reader.shape)]
    return np.concatenate(sizes)


def _append_batch(path: Path, layer: LayerDefinition, batch: GeometryBatch, shape: Shape) -> Array:
    georeferencing, request, geometries = layer.georeferencing, layer.request, batch.geometries
    if georeferencing.is_nonlinear:
        geometries = shapely.segmentize(geometries, _MAX_SEGMENT_LENGTH)
    if len(geometries):
        geometries = shapely.transform(geometries, georeferencing.to_map)
    crs = georeferencing.crs
    sizes = get_geodesic_size(geometries, crs) if crs else get_planar_size(batch.geometries)
    output_crs = crs.to_wkt() if crs else None
    if output_crs and path.suffix == ".geojson":
        geometries = reproject_geometries(geometries, output_crs, "EPSG:4326")
        output_crs = "EPSG:4326"
    if request.geometry_type == GeometryType.POLYGONS:
        geometries = shapely.orient_polygons(_repair_polygons(geometries))
    fields = {
        "sheet": np.full(len(geometries), request.sheet_name, object),
        "feature": np.full(len(geometries), request.feature, object),
        "confidence": np.where(layer.has_confidence, batch.confidence.round(3), np.nan),
        layer.size_field: sizes.astype(float),
        **batch.fields,
    }
    if "width" in fields:  # Convert from pixels to the unit of `layer.size_field`.
        pixel_size = georeferencing.compute_metres_per_pixel(*shape) or 1
        fields["width"] = (fields["width"] * pixel_size).round(2)
    ogr_geometry_type = OGR_GEOMETRY_TYPES[request.geometry_type]
    append_geometries(path, request.feature, ogr_geometry_type, geometries, fields, output_crs)
    return sizes


def _repair_polygons(polygons: Array) -> Array:
    """Repair invalid `polygons`, in which rounding moved a hole across the shell."""
    for index in np.flatnonzero(~shapely.is_valid(polygons)):
        parts = shapely.get_parts(shapely.make_valid(polygons[index], method="structure"))
        polygons[index] = parts[shapely.area(parts).argmax()]
    return polygons
