"""Vector metrics against a label: panoptic quality for polygons, and route accuracy for lines."""

from dataclasses import astuple, dataclass

import numpy as np
import shapely
from rasterio.features import rasterize
from scipy import ndimage
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.results.saved_mask import quantise_probabilities
from mapsam_runtime.vectors.graphs import find_first_indices
from mapsam_runtime.vectors.layer import vectorise_array
from mapsam_runtime.vectors.line_graph import assign_node_ids

# Areas and distances are in pixels.
MIN_COMPONENT_AREA = 200
MIN_ROUTE_LENGTH, MAX_ROUTE_LENGTH = 100, 600
MAX_SNAP_DISTANCE, LABEL_BUFFER_DISTANCE = 10, 8
_VERTEX_SPACING = 4
_MAX_RELATIVE_LENGTH_ERROR = 0.15
_ENDPOINT_STRIDE = 5  # Routes start and end at every fifth vertex.
_MAX_DISTANCE_MATRIX_SIZE = 4e6
_LABEL_POSTPROCESSING = Postprocessing(max_gap=0, keep_frame=True)


@dataclass(frozen=True)
class GeometryCounts:
    """Counts that can be summed over images."""

    matched_iou_sum: float = 0.0
    predicted_polygon_count: int = 0
    labelled_component_count: int = 0
    route_count: int = 0
    correct_route_count: int = 0
    predicted_length: float = 0.0
    length_on_labels: float = 0.0

    def __add__(self, other: "GeometryCounts") -> "GeometryCounts":
        return GeometryCounts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def scores(self) -> dict[str, float]:
        """The public scores; empty if the labels have no connected component and no route."""
        if self.labelled_component_count:
            object_count = self.predicted_polygon_count + self.labelled_component_count
            return {"pq": 2 * self.matched_iou_sum / object_count}
        if not self.route_count:
            return {}
        route_accuracy = self.correct_route_count / self.route_count
        length_fraction = self.length_on_labels / max(self.predicted_length, 1)
        return {"routes": route_accuracy, "length_on_labels": length_fraction}


def count_geometry_matches(
    probabilities_uint8: Array,
    foreground: Mask,
    valid_mask: Mask,
    geometry_type: GeometryType,
    geometry_stats: GeometryStats | None,
) -> GeometryCounts:
    """Score the vectors that `infer` derives from `probabilities_uint8`. Arrays are (H, W)."""
    saved_uint8 = quantise_probabilities(probabilities_uint8) * valid_mask
    predicted_batch = vectorise_array(saved_uint8, geometry_type, geometry_stats, Postprocessing())
    match geometry_type:
        case GeometryType.POLYGONS:
            return match_polygons(predicted_batch.geometries, foreground)
        case GeometryType.LINES:
            label_uint8 = foreground * np.uint8(255)
            label_batch = vectorise_array(label_uint8, geometry_type, None, _LABEL_POSTPROCESSING)
            return match_lines(predicted_batch.geometries, label_batch.geometries)


def match_polygons(polygons: Array, foreground: Mask) -> GeometryCounts:
    """Match each polygon to the connected component of `foreground` with an IoU above 0.5."""
    label_raster, component_count = ndimage.label(foreground)
    component_areas = np.bincount(label_raster.ravel())
    is_large_component = component_areas >= MIN_COMPONENT_AREA
    is_large_component[0] = False
    if not len(polygons):
        return GeometryCounts(labelled_component_count=int(is_large_component.sum()))
    polygons_with_ids = zip(polygons, range(1, len(polygons) + 1), strict=True)
    polygon_raster = rasterize(polygons_with_ids, foreground.shape, dtype="int32")
    overlap_mask = foreground & (polygon_raster > 0)
    pair_keys = polygon_raster[overlap_mask].astype(np.int64) * (component_count + 1)
    pair_keys, intersections = np.unique(pair_keys + label_raster[overlap_mask], return_counts=True)
    polygon_ids, component_ids = np.divmod(pair_keys, component_count + 1)
    area_sums = np.bincount(polygon_raster.ravel())[polygon_ids] + component_areas[component_ids]
    iou = intersections / (area_sums - intersections)
    matched_iou_sum = float(iou[(iou > 0.5) & is_large_component[component_ids]].sum())
    return GeometryCounts(matched_iou_sum, len(polygons), int(is_large_component.sum()))


def match_lines(predicted_lines: Array, label_lines: Array) -> GeometryCounts:
    """Count the label routes whose predicted shortest path exists and is within 15% in length."""
    predicted_length = float(shapely.length(predicted_lines).sum())
    if not len(label_lines):
        return GeometryCounts(predicted_length=predicted_length)
    label_graph = _RouteGraph(label_lines)
    predicted_graph = _RouteGraph(predicted_lines) if len(predicted_lines) else None
    ends = np.arange(0, len(label_graph.points), _ENDPOINT_STRIDE)
    node_count = max(len(label_graph.points), len(predicted_graph.points) if predicted_graph else 0)
    starts = np.arange(0, len(ends), int(len(ends) * node_count // _MAX_DISTANCE_MATRIX_SIZE) + 1)
    label_lengths = label_graph.compute_distances(ends[starts], ends, MAX_ROUTE_LENGTH)
    is_route = (label_lengths >= MIN_ROUTE_LENGTH) & (label_lengths <= MAX_ROUTE_LENGTH)
    sample_weight = len(ends) / len(starts)  # Compensates for subsampling `starts`.
    route_count = round(sample_weight * is_route.sum())
    if predicted_graph is None:
        return GeometryCounts(route_count=route_count)

    snap_distances, nearest_ids = KDTree(predicted_graph.points).query(label_graph.points[ends])
    max_length = MAX_ROUTE_LENGTH * (1 + _MAX_RELATIVE_LENGTH_ERROR)
    path_lengths = predicted_graph.compute_distances(nearest_ids[starts], nearest_ids, max_length)
    is_end_snapped = snap_distances <= MAX_SNAP_DISTANCE
    compared_mask = is_route & is_end_snapped[starts, None] & is_end_snapped
    path_lengths, label_lengths = path_lengths[compared_mask], label_lengths[compared_mask]
    is_correct = np.abs(path_lengths - label_lengths) <= _MAX_RELATIVE_LENGTH_ERROR * label_lengths
    midpoints = shapely.points(predicted_graph.points[predicted_graph.edges].mean(1))
    edge_ids, _ = shapely.STRtree(label_lines).query(midpoints, "dwithin", LABEL_BUFFER_DISTANCE)
    return GeometryCounts(
        route_count=route_count,
        correct_route_count=round(sample_weight * np.count_nonzero(is_correct)),
        predicted_length=predicted_length,
        length_on_labels=float(predicted_graph.edge_lengths[np.unique(edge_ids)].sum()),
    )


class _RouteGraph:
    """A graph of densified lines, which are connected only where they share a vertex."""

    def __init__(self, lines: Array) -> None:
        dense_lines = shapely.segmentize(lines, _VERTEX_SPACING)
        points, line_ids = shapely.get_coordinates(dense_lines, return_index=True)
        node_ids = assign_node_ids(points)
        self.points = points[find_first_indices(node_ids)]
        self.edges = np.column_stack([node_ids[:-1], node_ids[1:]])[line_ids[:-1] == line_ids[1:]]
        self.edge_lengths = np.hypot(*np.diff(self.points[self.edges], axis=1)[:, 0].T)

    def compute_distances(self, start_ids: Array, end_ids: Array, max_length: float) -> Array:
        matrix = coo_array((self.edge_lengths, self.edges.T), shape=(len(self.points),) * 2)
        distances = csgraph.dijkstra(matrix, directed=False, indices=start_ids, limit=max_length)
        return np.asarray(distances[:, end_ids])
