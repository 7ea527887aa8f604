"""Row-level edits of a GeoPackage that a GIS may also have open.

pyogrio can only write whole layers, which would lose user-defined fields and unsaved edits.
"""

import sqlite3
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mapsam_edge.common.qgis_styles import Symbol, write_styles
from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import InputError, describe_cause
from mapsam_runtime.gdal import configure_gdal, make_gdal_path
from mapsam_runtime.vectors.layer_file import append_geometries

type Row = dict[str, Any]  # By column name. "fid" is the primary key, and "geom" the geometry.

_METADATA_TABLES = {  # Each table that refers to layers, and its column of layer names
    "layer_styles": "f_table_name",
    "gpkg_extensions": "table_name",
    "gpkg_ogr_contents": "table_name",
    "gpkg_geometry_columns": "table_name",
    "gpkg_contents": "table_name",
}
_ENVELOPE_BYTES = 0, 32, 48, 48, 64
# GDAL links a separate SQLite library, and file locks do not work within one process.
_sqlite_lock = threading.RLock()


class GeoPackage:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @property
    def modification_times(self) -> dict[str, str]:
        """ISO 8601 timestamps by table name."""
        return dict(self._database.execute("SELECT table_name, last_change FROM gpkg_contents"))

    def read_rows(self, table: str) -> list[Row]:
        cursor = self._database.execute(f"SELECT * FROM {_quote_name(table)} ORDER BY fid")
        return [_decode_row(cursor, values) for values in cursor]

    def insert_row(self, table: str, row: Row) -> Row:
        column_values = dict(row)
        if "geom" in row:
            query = "SELECT srs_id FROM gpkg_contents WHERE table_name = ?"
            (srs_id,) = self._database.execute(query, [table]).fetchone()
            column_values["geom"] = struct.pack("<2sBBi", b"GP", 0, 1, srs_id) + row["geom"].wkb
        columns, placeholders = ", ".join(map(_quote_name, row)), ", ".join("?" * len(row))
        statement = f"INSERT INTO {_quote_name(table)} ({columns}) VALUES ({placeholders})"
        fid = self._database.execute(statement, list(column_values.values())).lastrowid
        self._record_modification(table)
        return row | {"fid": fid}

    def delete_row(self, table: str, fid: int) -> Row | None:
        """Return the deleted row, or None if `fid` does not exist."""
        cursor = self._database.execute(f"SELECT * FROM {_quote_name(table)} WHERE fid = ?", [fid])
        rows = [_decode_row(cursor, values) for values in cursor]
        self._database.execute(f"DELETE FROM {_quote_name(table)} WHERE fid = ?", [fid])
        self._record_modification(table)
        return rows[0] if rows else None

    def add_missing_columns(self, table: str, template_table: str) -> None:
        query = "SELECT name, type FROM pragma_table_info(?)"
        existing_columns = dict(self._database.execute(query, [table]))
        for column_name, sql_type in self._database.execute(query, [template_table]).fetchall():
            if column_name not in existing_columns:
                definition = f"{_quote_name(column_name)} {_quote_name(sql_type or 'TEXT')}"
                self._database.execute(f"ALTER TABLE {_quote_name(table)} ADD COLUMN {definition}")

    def drop_table(self, table: str) -> None:
        table_names = {name for (name,) in self._database.execute("SELECT name FROM sqlite_master")}
        for table_name in (table, f"rtree_{table}_geom"):
            self._database.execute(f"DROP TABLE IF EXISTS {_quote_name(table_name)}")
        for metadata_table, column in _METADATA_TABLES.items():
            if metadata_table in table_names:
                self._database.execute(f"DELETE FROM {metadata_table} WHERE {column} = ?", [table])

    def _record_modification(self, table: str) -> None:
        """Update the timestamp of `table`, and clear its extent so that a GIS recomputes it."""
        self._database.execute(
            "UPDATE gpkg_contents SET last_change = strftime('%Y-%m-%dT%H:%M:%fZ', 'now'), "
            "min_x = NULL, min_y = NULL, max_x = NULL, max_y = NULL WHERE table_name = ?",
            [table],
        )


@contextmanager
def open_geopackage(path: Path, writable: bool = False) -> Iterator[GeoPackage]:
    """Open `path` for one transaction, which is rolled back if the block raises."""
    if not path.is_file():
        raise InputError("the GeoPackage is missing; restore it from a backup.", path=path)
    try:
        with _sqlite_lock, closing(sqlite3.connect(path, timeout=10, autocommit=True)) as database:
            _register_spatial_functions(database)
            database.execute("BEGIN IMMEDIATE" if writable else "BEGIN")
            yield GeoPackage(database)
            database.execute("COMMIT")
    except sqlite3.Error as error:
        raise InputError(
            f"{path}: the GeoPackage cannot be used ({describe_cause(error)}); save or close it in "
            "your GIS, or restore it from a backup."
        ) from error


def add_table(
    path: Path,
    table: str,
    fields: Mapping[str, type],
    ogr_type: str | None = None,
    crs: str | None = None,
    symbol: Symbol | None = None,
) -> None:
    columns: dict[str, Array] = {field: np.empty(0, dtype) for field, dtype in fields.items()}
    geometries = None if ogr_type is None else np.empty(0, object)
    with _sqlite_lock, configure_gdal(), make_gdal_path(path, is_vector=True) as gdal_path:
        append_geometries(gdal_path, table, ogr_type, geometries, columns, crs, is_indexed=False)
        if symbol:
            write_styles(gdal_path, {table: symbol})


def _quote_name(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def _decode_row(cursor: sqlite3.Cursor, values: tuple[Any, ...]) -> Row:
    row = {column[0]: value for column, value in zip(cursor.description, values, strict=True)}
    return row | {"geom": _decode_geometry(row["geom"])} if "geom" in row else row


def _decode_geometry(blob: bytes | None) -> shapely.Geometry:
    if blob is None:
        return shapely.Polygon()
    wkb_offset = 8 + _ENVELOPE_BYTES[blob[3] >> 1 & 7]
    return shapely.force_2d(shapely.from_wkb(blob[wkb_offset:], on_invalid="fix"))


def _register_spatial_functions(database: sqlite3.Connection) -> None:
    """Define the SQL functions called by the triggers of a spatial index, which a GIS may add."""
    database.create_function("ST_IsEmpty", 1, lambda blob: _decode_geometry(blob).is_empty)
    for index, name in enumerate(("ST_MinX", "ST_MinY", "ST_MaxX", "ST_MaxY")):
        database.create_function(name, 1, lambda blob, i=index: _decode_geometry(blob).bounds[i])
