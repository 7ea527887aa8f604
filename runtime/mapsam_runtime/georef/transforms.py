"""Fit transforms from `pixel_xy` to `map_xy`. Both are (N, 2): x, then y."""

from collections.abc import Callable
from functools import partial

import numpy as np
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.transform import GCPTransformer, from_gcps

from mapsam_runtime.arrays import Array

type Shape = tuple[int, int]  # Height, width

POLYNOMIAL_ORDERS = {"order1": 1, "order2": 2, "order3": 3}
AFFINE_METHODS = ("order1", "helmert")
# Limits on the factor by which a fit amplifies an error in its control points:
_MAX_DEFAULT_ERROR_GAIN = 3.0  # For an automatically selected order
_MAX_ERROR_GAIN = 200.0  # For any order


def apply_affine(transform: Affine, points: Array) -> Array:
    (x, y), (a, b, c, d, e, f) = points.T, transform[:6]
    return np.column_stack([a * x + b * y + c, d * x + e * y + f])


def select_polynomial(pixel_xy: Array, shape: Shape) -> str:
    """Return the highest well-conditioned order. Six points in two rows underdetermine order 2."""
    for fit_method, order in (("order3", 3), ("order2", 2)):
        if _compute_error_gain(pixel_xy, shape, order) <= _MAX_DEFAULT_ERROR_GAIN:
            return fit_method
    return "order1"


def find_fit_error(fit_method: str, pixel_xy: Array, map_xy: Array, shape: Shape) -> str | None:
    """Return the reason why `fit_method` cannot be fitted, or None."""
    min_count = {"helmert": 2, "projective": 4, "order2": 6, "order3": 10}.get(fit_method, 3)
    if len(pixel_xy) < min_count:
        return f"{fit_method} needs {min_count} control points, and the sheet has {len(pixel_xy)}"
    if np.linalg.matrix_rank(map_xy - map_xy[0]) < min(2, min_count - 1):
        return "the control points are collinear"
    if fit_method in ("spline", "helmert") and len(np.unique(pixel_xy, axis=0)) < len(pixel_xy):
        return "two control points have the same pixel coordinates"
    order = POLYNOMIAL_ORDERS.get(fit_method, 1)
    if fit_method != "helmert" and _compute_error_gain(pixel_xy, shape, order) > _MAX_ERROR_GAIN:
        return f"the control points are {'collinear' if order == 1 else 'ill-conditioned'}"
    return None


def fit_affine(fit_method: str, pixel_xy: Array, map_xy: Array) -> Affine:
    """Return the transform of an affine `fit_method`, and otherwise an affine approximation."""
    if fit_method != "helmert":
        return from_gcps(to_gcps(pixel_xy, map_xy))
    # Rotation and scaling are one complex product. Rows increase downwards, so y is negated.
    factor, offset = np.polyfit(pixel_xy @ [1, -1j], map_xy @ [1, 1j], 1)
    return Affine(factor.real, factor.imag, offset.real, factor.imag, -factor.real, offset.imag)


def fit_nonlinear(fit_method: str, pixel_xy: Array, map_xy: Array) -> Callable[[Array], Array]:
    """Use GDAL's transformer for the methods that rasterio exposes: order 2 and the spline."""
    if fit_method in ("order2", "spline"):
        return partial(_transform_with_gdal, to_gcps(pixel_xy, map_xy), fit_method == "spline")
    centre, extent, origin = pixel_xy.mean(0), np.ptp(pixel_xy), map_xy.mean(0)
    if fit_method == "order3":
        design_matrix = _build_design_matrix((pixel_xy - centre) / extent, 3)
        weights = np.linalg.lstsq(design_matrix, map_xy - origin)[0]
        return lambda points: origin + _build_design_matrix((points - centre) / extent, 3) @ weights

    from skimage.transform import estimate_transform

    homography = estimate_transform("projective", pixel_xy, map_xy - origin)
    return lambda points: origin + homography(points)


def to_gcps(pixel_xy: Array, map_xy: Array) -> list[GroundControlPoint]:
    pairs = zip(pixel_xy.tolist(), map_xy.tolist(), strict=True)
    return [
        GroundControlPoint(row, column, x, y, id=str(point_id))
        for point_id, ((column, row), (x, y)) in enumerate(pairs, 1)
    ]


def _transform_with_gdal(gcps: list[GroundControlPoint], is_spline: bool, pixel_xy: Array) -> Array:
    with GCPTransformer(gcps, tps=is_spline) as transformer:
        return np.column_stack(transformer.xy(pixel_xy[:, 1], pixel_xy[:, 0], offset="ul"))


def _build_design_matrix(points: Array, order: int) -> Array:
    x, y = points.T
    exponents = [(i, j) for i in range(order + 1) for j in range(order + 1 - i)]
    return np.column_stack([x**i * y**j for i, j in exponents])


def _compute_error_gain(pixel_xy: Array, shape: Shape, order: int) -> float:
    """Return the fit's maximum standard error over the sheet, for unit errors in `pixel_xy`."""
    design_matrix = _build_design_matrix(pixel_xy / shape[::-1] - 0.5, order)
    if np.linalg.matrix_rank(design_matrix) < design_matrix.shape[1]:
        return np.inf
    # Exclude the collar, which has neither control points nor map content.
    offsets = np.linspace(-0.45, 0.45, 7)
    grid_matrix = _build_design_matrix(np.array([(x, y) for x in offsets for y in offsets]), order)
    return float(np.linalg.norm(grid_matrix @ np.linalg.pinv(design_matrix), axis=1).max())
