"""Write geometries to a GeoPackage or GeoJSON file."""

import errno
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import pyogrio
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import describe_cause


@contextmanager
def write_via_local_file(path: Path) -> Iterator[Path]:
    """Yield a temporary local path, and copy that file to `path` on success.

    SQLite is slow and unsafe on a network share, and pyogrio parses "!" in a path as an archive.
    """
    with TemporaryDirectory() as temporary_directory:
        local_path = Path(temporary_directory, f"layer{path.suffix}")
        try:
            yield local_path
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise OSError(errno.EIO, f"{describe_cause(error)}, in {gettempdir()}") from error
        shutil.copyfile(local_path, path)


def append_geometries(
    path: Path,
    layer_name: str,
    ogr_geometry_type: str | None,
    geometries: Array | None,
    fields: Mapping[str, Array],
    crs: str | None,
    is_indexed: bool = True,
) -> None:
    """Create the file and the layer if missing. `geometries=None` writes an attribute table."""
    is_geojson = path.suffix == ".geojson"
    gpkg_options = {"SPATIAL_INDEX": "YES" if is_indexed else "NO"}
    geojson_options = {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}
    pyogrio.raw.write(
        str(path),
        None if geometries is None else shapely.to_wkb(geometries),
        list(fields.values()),
        list(fields),
        layer=layer_name,
        driver="GeoJSON" if is_geojson else "GPKG",
        geometry_type=ogr_geometry_type,
        crs=crs,
        append=path.exists(),
        # GeoPackage 1.3 opens without a warning in older QGIS.
        dataset_options={} if is_geojson else {"VERSION": "1.3"},
        layer_options=geojson_options if is_geojson else gpkg_options,
    )
