"""A columnar table of geometries and their attributes, from any number of sheets."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely

from mapsam_runtime.arrays import Array
from mapsam_runtime.model import GeometryType

DIMENSIONS = {GeometryType.LINES: 1, GeometryType.POLYGONS: 2}


@dataclass(frozen=True)
class GeometryTable:
    geometries: Array
    sheet_ids: Array
    confidence: Array  # NaN for a geometry that the user added
    widths: Array
    tolerances: Array  # In CRS units: the typical line width, or the pixel size for polygons

    def __len__(self) -> int:
        return len(self.geometries)

    def __getitem__(self, selection: Array) -> Self:
        return type(self)(*(column[selection] for column in vars(self).values()))

    def replace_geometries(self, geometries: Array) -> Self:
        return replace(self, geometries=geometries)

    def to_wkb(self) -> Self:
        return self.replace_geometries(shapely.to_wkb(self.geometries))

    def explode_parts(self, dimension: int) -> Self:
        """Return one row per non-empty part of `dimension`: 1 for lines, 2 for polygons."""
        table = self
        while (shapely.get_type_id(table.geometries) > shapely.GeometryType.POLYGON).any():
            parts, row_indices = shapely.get_parts(table.geometries, return_index=True)
            table = table[row_indices].replace_geometries(parts)
        has_dimension = shapely.get_dimensions(table.geometries) == dimension
        return table[has_dimension & (shapely.length(table.geometries) > 0)]

    def merge_rows(self, group_ids: Array, geometries: Array, weights: Array) -> tuple[Self, Array]:
        """Return one row per group, with weighted mean attributes, and its set of sheet ids."""
        group_count = len(geometries)

        def compute_means(values: Array) -> Array:
            weight_sums = np.bincount(group_ids, weights * ~np.isnan(values), group_count)
            value_sums = np.bincount(group_ids, weights * np.nan_to_num(values), group_count)
            return np.where(weight_sums > 0, value_sums / weight_sums.clip(min=1e-300), np.nan)

        sheet_sets = np.array([set() for _ in range(group_count)], object)
        sheet_ids = np.zeros(group_count, int)
        sheet_ids[group_ids] = self.sheet_ids
        for group_id, sheet_id in zip(group_ids.tolist(), self.sheet_ids.tolist(), strict=True):
            sheet_sets[group_id].add(sheet_id)
        means = map(compute_means, (self.confidence, self.widths, self.tolerances))
        return type(self)(geometries, sheet_ids, *means), sheet_sets
