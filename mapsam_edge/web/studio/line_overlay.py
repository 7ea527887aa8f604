"""Rasterises a result's vectorised lines, which show where gaps in the mask were closed."""

from pathlib import Path

import numpy as np
import shapely

from mapsam_edge.merging.sheet_vectors import read_mask_georeferencing, select_vector_source
from mapsam_edge.web.studio.sheet_view import SheetView, get_tile_window, window_to_polygon
from mapsam_edge.web.studio.tile_cache import TILE_SHAPE
from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.georef.geodesy import reproject_geometries
from mapsam_runtime.model import GeometryType
from mapsam_runtime.results.result_files import get_size_and_mtime
from mapsam_runtime.results.status import CompletedResult
from mapsam_runtime.sheets.area_of_interest import rasterise_window
from mapsam_runtime.sheets.vector_layer import read_vector_layer

_MAX_CACHED_FILE_COUNT = 8


class LineOverlay:
    def __init__(self) -> None:
        self._rtrees: dict[tuple[Path, object], shapely.STRtree] = {}

    def rasterise_tile(
        self, result: CompletedResult, view: SheetView, zoom_level: int, row: int, column: int
    ) -> Mask:
        """Lines are two pixels wide at every zoom level."""
        path = select_vector_source(result, GeometryType.LINES, has_annotation_regions=False).path
        if path is None:
            return np.zeros(TILE_SHAPE, bool)
        if (tree := self._rtrees.get(key := (path, get_size_and_mtime(path)))) is None:
            tree = shapely.STRtree(_read_lines_in_pixels(path, result, view))
            self._rtrees = dict([*self._rtrees.items(), (key, tree)][-_MAX_CACHED_FILE_COUNT:])
        line_indices = tree.query(window_to_polygon(get_tile_window(zoom_level, row, column)))
        lines = shapely.transform(tree.geometries[line_indices], lambda xy: xy / 2**zoom_level)
        polygons = shapely.buffer(lines, 1, quad_segs=1)
        return rasterise_window(polygons, get_tile_window(0, row, column))


def _read_lines_in_pixels(path: Path, result: CompletedResult, view: SheetView) -> Array:
    layer = read_vector_layer(path, None, "one layer in the file")
    lines, georeferencing = layer.geometries, read_mask_georeferencing(result)
    if layer.crs and not georeferencing.crs:  # The scan was georeferenced after inference.
        georeferencing = view.sheet.georeferencing
    if layer.crs and georeferencing.crs and layer.crs != georeferencing.crs:
        lines = reproject_geometries(lines, layer.crs.to_wkt(), georeferencing.crs.to_wkt())
    return np.asarray(shapely.transform(lines, georeferencing.to_pixels)) if len(lines) else lines
