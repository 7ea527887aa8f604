"""The mapping between a sheet's pixel coordinates and map coordinates."""

import dataclasses
import math
from typing import Any, Self

import msgspec
import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import DatasetReader

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import hash_json
from mapsam_runtime.georef import transforms
from mapsam_runtime.georef.transforms import Shape, apply_affine

METHOD_TAG = "MAPSAM_EDGE_TRANSFORMATION"  # GeoTIFF tag of a mask that has control points
_INVERSE_ITERATION_COUNT = 12  # Fixed-point iterations that invert a nonlinear transform


class ControlPointFit(msgspec.Struct, frozen=True):
    """The transformation that was fitted to a sheet's control points."""

    method: str  # A stored key
    point_count: int = msgspec.field(name="points")
    residual_px: float  # Root mean square error at the control points


@dataclasses.dataclass(frozen=True, eq=False)
class Georeferencing:
    """An affine transform, control points, or neither. Coordinates are (N, 2): x, then y."""

    crs: CRS | None = None
    transform: Affine | None = None
    control_points: Array | None = None  # (N, 4): column, row, x, y
    method: str | None = None  # Fits `control_points`; `apply_overrides` sets the default.

    @classmethod
    def from_dataset(cls, dataset: DatasetReader) -> Self:
        if not dataset.transform.is_identity:
            return cls(dataset.crs or None, dataset.transform)
        points, crs = dataset.gcps
        if not points:
            return cls()
        control_points = np.array([(point.col, point.row, point.x, point.y) for point in points])
        return cls(crs or None, None, control_points, dataset.tags().get(METHOD_TAG))

    def apply_overrides(self, shape: Shape, crs: str | None, fit_method: str | None) -> Self:
        """Return a copy with `fit_method`, and with `crs` if `self.crs` is missing or invalid."""
        result = self
        if self.control_points is not None:
            fit_method = fit_method or self.method
            fit_method = fit_method or transforms.select_polynomial(self._point_pairs[0], shape)
            result = dataclasses.replace(result, method=fit_method)
        if crs and self.is_georeferenced and (self.crs is None or self._has_invalid_degrees(shape)):
            result = dataclasses.replace(result, crs=CRS.from_user_input(crs))
        return result

    @property
    def is_georeferenced(self) -> bool:
        return self.transform is not None or self.control_points is not None

    @property
    def is_nonlinear(self) -> bool:
        """Whether the transform is not affine, so that straight edges must be densified."""
        return self.control_points is not None and self.method not in transforms.AFFINE_METHODS

    @property
    def profile(self) -> dict[str, Any]:
        """Arguments of `rasterio.open`. Affine fits omit GCPs, which a GIS would refit."""
        if self.is_nonlinear:
            return {"crs": self.crs or CRS(), "gcps": transforms.to_gcps(*self._point_pairs)}
        return {"crs": self.crs, "transform": self.affine} if self.is_georeferenced else {}

    @property
    def sha256(self) -> str:
        points = self.control_points
        rows = [] if points is None else points[:, [1, 0, 2, 3]].tolist()
        wkt = self.crs and self.crs.to_wkt()
        hash_inputs = [wkt, self.transform and self.transform.to_gdal(), rows]
        gdal_method = "order1" if len(rows) < 6 else "order2"
        return hash_json(
            hash_inputs + ([] if self.method in (None, gdal_method) else [self.method])
        )

    @property
    def control_point_fit(self) -> ControlPointFit | None:
        if self.control_points is None or self.method is None:
            return None
        (pixel_points, map_points), inverse = self._point_pairs, ~self.affine
        fitted_points = apply_affine(inverse, self.to_map(pixel_points))
        residuals = fitted_points - apply_affine(inverse, map_points)
        rms_error = math.sqrt(np.mean(residuals**2) * 2)
        return ControlPointFit(self.method, len(pixel_points), round(rms_error, 2))

    @property
    def affine(self) -> Affine:
        """The transform, or the best affine approximation of a nonlinear transform."""
        if self.control_points is not None:
            return transforms.fit_affine(self.method or "order1", *self._point_pairs)
        # QGIS displays a raster with no georeferencing at negative y.
        return self.transform if self.transform is not None else Affine.scale(1, -1)

    def validate_transform(self, sheet_name: str, shape: Shape) -> None:
        """Raise `SheetError` if the transform is degenerate or contradicts the CRS."""
        if self.control_points is not None:
            fit_method = self.method or "order1"
            if reason := transforms.find_fit_error(fit_method, *self._point_pairs, shape):
                raise SheetError(
                    f"the sheet cannot be georeferenced, as {reason}; add well-distributed "
                    f"control points, or use a --transformation other than {fit_method}.",
                    path=sheet_name,
                )
        elif self.affine.is_degenerate:
            message = "the geotransform has a pixel size of 0; georeference the sheet again."
            raise SheetError(message, path=sheet_name)
        if self._has_invalid_degrees(shape):
            x, y = self._get_reference_coordinates(shape)[0]
            raise SheetError(
                f"the coordinates, such as {x:.0f}, {y:.0f}, are tagged as degrees but must be "
                "metres or feet; set the correct CRS with --crs.",
                path=sheet_name,
            )

    def validate_for_geojson(self, sheet_name: str) -> None:
        if self.crs is None or not (self.crs.is_geographic or self.crs.is_projected):
            qualifier = "no" if self.crs is None else "only a local"
            raise SheetError(
                f"GeoJSON must be in WGS 84, and this sheet has {qualifier} coordinate system; "
                "use --vector-format gpkg, or georeference the sheet.",
                path=sheet_name,
            )

    def to_map(self, pixel_points: Array) -> Array:
        """In `pixel_points`, (0, 0) is the top-left corner of the first pixel."""
        if self.is_nonlinear and self.method:
            return transforms.fit_nonlinear(self.method, *self._point_pairs)(pixel_points)
        return apply_affine(self.affine, pixel_points)

    def to_pixels(self, map_coordinates: Array) -> Array:
        """Invert `to_map`. A nonlinear inverse converges only on and near the sheet."""
        inverse = ~self.affine
        points = affine_points = apply_affine(inverse, map_coordinates)
        for _ in range(_INVERSE_ITERATION_COUNT if self.is_nonlinear else 0):
            points = points + affine_points - apply_affine(inverse, self.to_map(points))
        return points

    def compute_metres_per_pixel(self, height: int, width: int) -> float | None:
        """Return the ground resolution at the sheet's centre, or None if there is no CRS."""
        if not self.is_georeferenced or self.crs is None:
            return None
        import shapely

        from mapsam_runtime.georef.geodesy import get_geodesic_size

        pixel_box = shapely.box(width / 2, height / 2, width / 2 + 1, height / 2 + 1)
        (pixel_area,) = get_geodesic_size(shapely.transform([pixel_box], self.to_map), self.crs)
        return math.sqrt(pixel_area)

    def compute_pixel_aspect_ratio(self, shape: Shape) -> float:
        """Return a pixel's ground width over its height in a geographic CRS, and otherwise 1."""
        if self.transform is None or self.crs is None or not self.crs.is_geographic:
            return 1.0
        radians_per_unit = self.crs.units_factor[1]
        latitudes = self._get_reference_coordinates(shape)[:, 1] * radians_per_unit
        # A continental map may be equirectangular, and near a pole the ratio is not constant.
        if np.ptp(latitudes) > math.radians(10) or np.abs(latitudes).max() > math.radians(85):
            return 1.0
        cosine, (a, b, _, d, e) = math.cos(latitudes.mean()), self.transform[:5]
        return math.hypot(a * cosine, d) / math.hypot(b * cosine, e)

    @property
    def _point_pairs(self) -> tuple[Array, Array]:
        assert self.control_points is not None
        return self.control_points[:, :2], self.control_points[:, 2:]

    def _get_reference_coordinates(self, shape: Shape) -> Array:
        if self.control_points is not None:
            return self._point_pairs[1]
        return apply_affine(self.affine, get_image_corners(shape))

    def _has_invalid_degrees(self, shape: Shape) -> bool:
        if self.crs is None or not self.crs.is_geographic:
            return False
        # The limits allow for a collar that extends past a pole, and for a CRS in grads.
        return bool((np.abs(self._get_reference_coordinates(shape)) > (450, 135)).any())


def get_image_corners(shape: Shape) -> Array:
    height, width = shape
    return np.array([(0, 0), (width, 0), (width, height), (0, height)], float)
