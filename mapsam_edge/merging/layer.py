"""One feature's merged layer. Only geometries near a sheet border are kept parsed and modified."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from shapely import STRtree

from mapsam_edge.merging import lines, polygons
from mapsam_edge.merging.table import DIMENSIONS, GeometryTable
from mapsam_runtime.arrays import Array
from mapsam_runtime.georef.geodesy import get_geodesic_size
from mapsam_runtime.model import GeometryType
from mapsam_runtime.vectors.layer_file import append_geometries
from mapsam_runtime.vectors.line_graph import assign_node_ids, get_endpoints, label_line_components
from mapsam_runtime.vectors.types import COMPONENT_FIELD, OGR_GEOMETRY_TYPES, concatenate_columns

DANGLES_LAYER = "loose ends"  # A stored layer name
_JOIN_MODULES = {GeometryType.LINES: lines, GeometryType.POLYGONS: polygons}
_WRITE_BATCH_SIZE = 50_000
type Fields = dict[str, Array]


@dataclass(frozen=True)
class LayerTotals:
    """The field names are public API."""

    feature: str
    kind: GeometryType
    sheets: int  # The number of sheets
    shapes: int  # The number of geometries
    size: float  # Metres for lines, square metres for polygons
    pieces: int | None = None  # Connected components. The last three fields are None for polygons.
    loose_ends: int | None = None  # Dangles
    loose_at_borders: int | None = None  # Dangles at a border between sheets

    def __str__(self) -> str:
        prefix = f"{self.feature}, from {self.sheets:,} sheets: {self.shapes:,} {self.kind}"
        match self.kind:
            case GeometryType.POLYGONS:
                return f"{prefix}, {self.size / 10_000:,.1f} ha."
            case GeometryType.LINES:
                return (
                    f"{prefix}, {self.size / 1000:,.1f} km. Connected components: {self.pieces:,}. "
                    f"Dangles: {self.loose_ends:,}, of which {self.loose_at_borders:,} at borders; "
                    f"see the layer {DANGLES_LAYER!r}."
                )


class MergedLayer:
    def __init__(
        self, feature: str, geometry_type: GeometryType, crs: str, sheet_names: Array, tree: STRtree
    ) -> None:
        """`sheet_names` and the clip regions in `tree` are indexed by sheet id."""
        self._feature, self._geometry_type, self._crs = feature, geometry_type, crs
        self._sheet_names, self._regions = sheet_names, tree
        self._is_edited = np.zeros(len(sheet_names), bool)
        self._border_tables: list[GeometryTable] = []
        self._interior_tables: list[GeometryTable] = []  # As WKB, which needs far less memory
        self._interior_endpoints: list[Array] = [np.empty((0, 2, 2))]

    def add_sheet(
        self, sheet_id: int, footprint: shapely.Geometry, table: GeometryTable, is_edited: bool
    ) -> None:
        self._is_edited[sheet_id], join_module = is_edited, _JOIN_MODULES[self._geometry_type]
        distance = table.tolerances.max(initial=0) * join_module.BORDER_DISTANCE
        sheet_ids = self._regions.query(footprint, "dwithin", distance)
        neighbours = shapely.union_all(self._regions.geometries[sheet_ids[sheet_ids != sheet_id]])
        shapely.prepare(neighbours)
        is_near_border = shapely.dwithin(neighbours, table.geometries, distance)
        border_rows, interior_rows = table[is_near_border], table[~is_near_border]
        # Subtracting the other regions preserves user-added geometries outside all sheets.
        geometries = shapely.difference(border_rows.geometries, neighbours)
        dimension = DIMENSIONS[self._geometry_type]
        border_rows = border_rows.replace_geometries(geometries).explode_parts(dimension)
        if self._geometry_type == GeometryType.LINES:
            if is_edited:  # Any endpoint may need snapping.
                border_rows = concatenate_columns([border_rows, interior_rows])
                interior_rows = table[np.empty(0, int)]
            self._interior_endpoints.append(get_endpoints(interior_rows.geometries))
        self._border_tables.append(border_rows)
        self._interior_tables.append(interior_rows.to_wkb())

    def write_layer(self, path: Path) -> LayerTotals:
        rows, regions = concatenate_columns(self._border_tables), self._regions
        match self._geometry_type:
            case GeometryType.POLYGONS:
                table, fields = self._collect_rows(*polygons.dissolve_polygons(rows, regions))
                total_size = self._write_geometries(path, table, fields, "area_m2")
                network_counts: tuple[int, ...] = ()
            case GeometryType.LINES:
                endpoints = np.concatenate(self._interior_endpoints)
                rows, sheet_sets = lines.join_lines(rows, endpoints, regions, self._is_edited)
                table, fields = self._collect_rows(rows, sheet_sets)
                endpoints = np.concatenate([endpoints, get_endpoints(rows.geometries)])
                node_ids = assign_node_ids(endpoints)
                component_ids = label_line_components(node_ids).astype(int) + 1
                fields |= {"width": table.widths.round(2), "from_node": node_ids[:, 0] + 1}
                fields |= {"to_node": node_ids[:, 1] + 1, COMPONENT_FIELD: component_ids}
                total_size = self._write_geometries(path, table, fields, "length_m")
                dangle_counts = self._write_dangles(path, table, endpoints, node_ids)
                network_counts = int(component_ids.max(initial=0)), *dangle_counts
        totals = len(self._interior_tables), len(table), total_size
        return LayerTotals(self._feature, self._geometry_type, *totals, *network_counts)

    def _collect_rows(self, rows: GeometryTable, sheet_sets: Array) -> tuple[GeometryTable, Fields]:
        """Return the interior rows and the border `rows`, as WKB, and their common fields."""
        interior_names = [self._sheet_names[table.sheet_ids] for table in self._interior_tables]
        border_names = [" | ".join(self._sheet_names[sorted(ids)]) for ids in sheet_sets]
        table = concatenate_columns([*self._interior_tables, rows.to_wkb()])
        sheets_field = np.concatenate([*interior_names, np.array(border_names, object)])
        return table, {"sheets": sheets_field, "confidence": table.confidence.round(3)}

    def _write_geometries(
        self, path: Path, table: GeometryTable, fields: Fields, size_field: str
    ) -> float:
        total_size, ogr_type = 0.0, OGR_GEOMETRY_TYPES[self._geometry_type]
        for start in range(0, max(1, len(table)), _WRITE_BATCH_SIZE):
            rows = slice(start, start + _WRITE_BATCH_SIZE)
            geometries = shapely.orient_polygons(shapely.from_wkb(table.geometries[rows]))
            batch_fields = {key: values[rows] for key, values in fields.items()}
            batch_fields[size_field] = get_geodesic_size(geometries, CRS.from_wkt(self._crs))
            append_geometries(path, self._feature, ogr_type, geometries, batch_fields, self._crs)
            total_size += float(batch_fields[size_field].sum())
        return total_size

    def _write_dangles(
        self, path: Path, table: GeometryTable, endpoints: Array, node_ids: Array
    ) -> tuple[int, int]:
        """Write dangles, except at the collection's edge. Return the total and border counts."""
        line_ids, end_ids = np.nonzero(np.bincount(node_ids.ravel())[node_ids] == 1)
        points = shapely.points(endpoints[line_ids, end_ids])
        borders = STRtree(shapely.boundary(self._regions.geometries))
        radii = lines.BORDER_DISTANCE / 2 * table.tolerances[line_ids]
        border_counts = np.bincount(borders.query(points, "dwithin", radii)[0], None, len(points))
        keep_mask = border_counts != 1
        fields = {
            "feature": np.full(keep_mask.sum(), self._feature, object),
            "sheet": self._sheet_names[table.sheet_ids[line_ids[keep_mask]]],
            "node": node_ids[line_ids, end_ids][keep_mask] + 1,
            "at_border": border_counts[keep_mask] > 1,
        }
        append_geometries(path, DANGLES_LAYER, "Point", points[keep_mask], fields, self._crs)
        return int(keep_mask.sum()), int(fields["at_border"].sum())
