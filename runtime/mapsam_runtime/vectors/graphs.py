"""Connected components and paths of graphs. `edges` is (edge count, 2) node indices."""

import numpy as np
from scipy.sparse import coo_array, csgraph

from mapsam_runtime.arrays import Array


def label_components(edges: Array, node_count: int) -> Array:
    """Return the connected component id of each node."""
    matrix = _to_adjacency_matrix(edges, node_count)
    return np.asarray(csgraph.connected_components(matrix, directed=False)[1])


def traverse_paths(edges: Array, node_count: int, start_nodes: Array) -> tuple[Array, Array]:
    """Traverse a graph of disjoint simple paths, each from its end in `start_nodes`.

    Returns the nodes in traversal order, and each node's path as an index into `start_nodes`.
    """
    path_by_component = np.zeros(node_count + 1, np.int64)
    component_ids = label_components(edges, node_count)
    path_by_component[component_ids[start_nodes]] = np.arange(len(start_nodes))
    root_edges = np.column_stack([np.full(len(start_nodes), node_count), start_nodes])
    matrix = _to_adjacency_matrix(np.concatenate([edges, root_edges]), node_count + 1)
    nodes = csgraph.breadth_first_order(matrix, node_count, False, False)[1:]
    path_ids = path_by_component[component_ids[nodes]]
    order = np.argsort(path_ids, kind="stable")
    return nodes[order], path_ids[order]


def find_first_indices(values: Array) -> Array:
    """Return the index of the first occurrence of each distinct value, by ascending value."""
    return np.unique(values, return_index=True)[1]


def compact_ids(ids: Array) -> Array:
    """Map `ids` to consecutive integers from 0, preserving their order."""
    return np.unique(ids, return_inverse=True)[1]


def _to_adjacency_matrix(edges: Array, node_count: int) -> coo_array:
    return coo_array((np.ones(len(edges), bool), edges.T), shape=(node_count, node_count))
