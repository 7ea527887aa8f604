"""Join lines across the borders between sheets (edge matching)."""

from itertools import pairwise

import numpy as np
import shapely
from shapely import STRtree

from mapsam_edge.merging.table import GeometryTable
from mapsam_runtime.arrays import Array
from mapsam_runtime.vectors.graphs import compact_ids, find_first_indices, label_components
from mapsam_runtime.vectors.line_graph import LineGraph
from mapsam_runtime.vectors.types import concatenate_columns

# In line widths:
BORDER_DISTANCE = 4.0  # Lines may end this far from a sheet's edge, where tiles lack context.
_SNAP_DISTANCE, _FACING_SNAP_DISTANCE = 2.5, 8.0  # Between dangles of any, or opposite, headings
_MIN_DUPLICATE_LENGTH = 2.5  # Lines of two sheets that coincide for this length are duplicates.
_MIN_ISOLATED_LENGTH = 1.5


def join_lines(
    table: GeometryTable, fixed_nodes: Array, clip_regions: STRtree, is_edited: Array
) -> tuple[GeometryTable, Array]:
    """Return the joined lines, and the set of sheet ids of each.

    `fixed_nodes` are the endpoints of the lines not in `table`. `is_edited` is by sheet id.
    """
    if not len(table):
        return table, np.empty(0, object)
    table = _bridge_dangles(_remove_duplicates(table), fixed_nodes, clip_regions, is_edited)
    graph = LineGraph(table.geometries)
    line_ids, end_ids = np.nonzero(_has_degree(graph, 2, fixed_nodes))
    pairs = line_ids[np.argsort(graph.node_ids[line_ids, end_ids], kind="stable")].reshape(-1, 2)
    group_ids = label_components(pairs, len(table))
    lines = _merge_groups(table.geometries, group_ids)
    # Rings stay unmerged: a merged ring starts at an arbitrary point, and loses its junction.
    if (is_ring := shapely.is_closed(lines)[group_ids]).any():
        group_ids = compact_ids(np.where(is_ring, len(table) + np.arange(len(table)), group_ids))
        lines = _merge_groups(table.geometries, group_ids)
    table, sheet_sets = table.merge_rows(group_ids, lines, graph.lengths)

    graph = LineGraph(table.geometries)
    is_fragment = _has_degree(graph, 1, fixed_nodes).all(1) & ~is_edited[table.sheet_ids]
    is_fragment &= graph.lengths < _MIN_ISOLATED_LENGTH * table.tolerances
    return table[~is_fragment], sheet_sets[~is_fragment]


def _merge_groups(lines: Array, group_ids: Array) -> Array:
    order = np.argsort(group_ids, kind="stable")
    groups = shapely.multilinestrings(lines[order], indices=group_ids[order])
    return np.asarray(shapely.line_merge(groups))


def _has_degree(graph: LineGraph, degree: int, fixed_nodes: Array) -> Array:
    """Return (lines, 2): whether each endpoint has `degree` and is not in `fixed_nodes`."""
    is_fixed = np.isin(graph.endpoints @ [1, 1j], fixed_nodes @ [1, 1j])
    return np.asarray((graph.degrees == degree) & ~is_fixed)


def _remove_duplicates(table: GeometryTable) -> GeometryTable:
    """Keep a line that runs along a border only on the sheet with the lower id."""
    lines = table.geometries.copy()
    pairs = STRtree(lines).query(lines, "dwithin", table.tolerances)
    duplicates, originals = pairs[:, table.sheet_ids[pairs[0]] > table.sheet_ids[pairs[1]]]
    tolerances = table.tolerances[duplicates]
    buffers = shapely.buffer(lines[originals], tolerances, quad_segs=2, cap_style="flat")
    overlap_lengths = shapely.length(shapely.intersection(lines[duplicates], buffers))
    for index in np.flatnonzero(overlap_lengths > _MIN_DUPLICATE_LENGTH * tolerances):
        lines[duplicates[index]] = shapely.difference(lines[duplicates[index]], buffers[index])
    return table.replace_geometries(lines).explode_parts(1)


def _bridge_dangles(
    table: GeometryTable, fixed_nodes: Array, clip_regions: STRtree, is_edited: Array
) -> GeometryTable:
    graph, lines = LineGraph(table.geometries), table.geometries.copy()
    line_ids, end_ids = np.nonzero(_has_degree(graph, 1, fixed_nodes))
    widths, sheet_ids = table.tolerances[line_ids], table.sheet_ids[line_ids]
    dangles = shapely.points(coordinates := graph.endpoints[line_ids, end_ids])
    sources, nearby_ids = clip_regions.query(dangles, "dwithin", BORDER_DISTANCE * widths)
    is_at_border = np.zeros(len(dangles), bool)
    is_at_border[sources[nearby_ids != sheet_ids[sources]]] = True

    # Connect pairs of dangles, by ascending distance.
    pairs = STRtree(dangles).query(dangles, "dwithin", _FACING_SNAP_DISTANCE * widths)
    pairs = pairs[:, is_at_border[pairs].all(0) & (sheet_ids[pairs[0]] < sheet_ids[pairs[1]])]
    deltas = coordinates[pairs[1]] - coordinates[pairs[0]]
    headings, distances = graph.compute_headings(line_ids, end_ids, 2 * widths), np.hypot(*deltas.T)
    source_alignment, target_alignment = (deltas * headings[pairs]).sum(2)
    is_facing = np.minimum(source_alignment, -target_alignment) > 0.7 * distances
    is_match = is_facing | (distances <= _SNAP_DISTANCE * widths[pairs[0]])
    is_joined, bridges, source_line_ids = np.zeros(len(dangles), bool), [], []
    for pair in pairs.T[is_match][np.argsort(distances[is_match], kind="stable")]:
        if not is_joined[pair].any():
            is_joined[pair] = True
            bridges.append(coordinates[pair])
            source_line_ids.append(line_ids[pair[0]])

    # Snap the other dangles to the nearest line. User-edited lines also snap within their sheet.
    radii = np.where(is_at_border, _SNAP_DISTANCE, is_edited[sheet_ids] * 0.5) * widths * ~is_joined
    sources, targets = pairs = STRtree(lines).query(dangles, "dwithin", radii)
    is_match = (table.sheet_ids[targets] != sheet_ids[sources]) | is_edited[sheet_ids[sources]]
    is_match &= (targets != line_ids[sources]) & (radii[sources] > 0)
    sources, targets = pairs = pairs[:, is_match]
    order = np.argsort(shapely.distance(dangles[sources], lines[targets]), kind="stable")
    split_points: dict[int, list[Array]] = {}
    for source, target in pairs.T[order[find_first_indices(sources[order])]]:
        bridges.append(np.array(shapely.shortest_line(dangles[source], lines[target]).coords))
        source_line_ids.append(line_ids[source])
        split_points.setdefault(target, []).append(bridges[-1][1])
    for target, points in split_points.items():
        lines[target] = _split_line(lines[target], np.array(points))
    bridge_lines = shapely.linestrings(np.reshape(bridges, (-1, 2, 2)))
    bridge_table = table[np.array(source_line_ids, int)].replace_geometries(bridge_lines)
    return concatenate_columns([table.replace_geometries(lines), bridge_table]).explode_parts(1)


def _split_line(line: shapely.LineString, points: Array) -> shapely.MultiLineString:
    """Split `line` so that the parts end exactly at `points`, which must lie on `line`."""
    vertices = shapely.get_coordinates(line)
    distances = np.concatenate([[0], np.cumsum(np.hypot(*np.diff(vertices, axis=0).T))])
    point_distances = shapely.line_locate_point(line, shapely.points(points))
    order = np.argsort(point_distances)
    bounds = pairwise([0, *point_distances[order], distances[-1]])
    endpoints = pairwise([vertices[0], *points[order], vertices[-1]])
    parts = [
        [start_point, *vertices[(distances > start) & (distances < stop)], end_point]
        for (start, stop), (start_point, end_point) in zip(bounds, endpoints, strict=True)
    ]
    return shapely.MultiLineString(parts)
