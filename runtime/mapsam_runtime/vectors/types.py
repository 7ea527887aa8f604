"""The input and output types of vectorisation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mapsam_runtime.arrays import Array
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing

COMPONENT_FIELD = "piece"  # The stored column name of the connected component id
DEFAULT_MIN_CONFIDENCE = 0.8  # Applies only to small polygons and short isolated lines
OGR_GEOMETRY_TYPES = {GeometryType.LINES: "LineString", GeometryType.POLYGONS: "Polygon"}


@dataclass(frozen=True)
class VectorisationRequest:
    sheet_name: str
    feature: str
    geometry_type: GeometryType
    geometry_stats: GeometryStats | None  # In the sheet's pixels
    postprocessing: Postprocessing


@dataclass(frozen=True)
class GeometryBatch:
    """Lines or polygons in a sheet's pixel coordinates."""

    geometries: Array
    confidence: Array  # The mean probability of each geometry
    fields: dict[str, Array] = field(default_factory=dict)


def concatenate_columns[T](tables: Sequence[T]) -> T:
    """Concatenate instances of a dataclass whose fields are all arrays, field by field."""
    columns = zip(*(vars(table).values() for table in tables), strict=True)
    return type(tables[0])(*map(np.concatenate, columns))
