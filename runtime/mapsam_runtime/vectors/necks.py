"""Split adjacent polygons that the mask connects by a narrow neck."""

import numpy as np
import shapely

from mapsam_runtime.arrays import Array

_MAX_POINT_COUNT = 5000  # A larger polygon is slow to split, and unlikely to be a merged pair.


def split_at_necks(polygons: Array, neck_width: float, min_area: float) -> tuple[Array, Array]:
    """Return the parts, each of at least `min_area`, and each part's index in `polygons`."""
    areas = shapely.area(polygons)
    is_concave = shapely.area(shapely.convex_hull(polygons)) - areas > neck_width**2
    is_splittable = shapely.get_num_coordinates(polygons) < _MAX_POINT_COUNT
    candidates = np.flatnonzero((areas > 2 * min_area) & is_concave & is_splittable)
    erosions = shapely.buffer(polygons[candidates], -neck_width / 2, quad_segs=2)
    is_multipart = shapely.get_num_geometries(erosions) > 1
    all_parts, source_indices, is_unsplit = [], [], np.ones(len(polygons), bool)
    for index, cores in zip(candidates[is_multipart], erosions[is_multipart], strict=True):
        parts = _split_polygon(polygons[index], shapely.get_parts(cores), neck_width, min_area)
        if len(parts) > 1:
            is_unsplit[index] = False
            all_parts += parts
            source_indices += [index] * len(parts)
    return (
        np.concatenate([polygons[is_unsplit], np.array(all_parts, object)]),
        np.concatenate([np.flatnonzero(is_unsplit), np.array(source_indices, int)]),
    )


def _split_polygon(polygon: Array, cores: Array, neck_width: float, min_area: float) -> list[Array]:
    openings = shapely.buffer(cores, neck_width / 2 + 0.01, join_style="mitre", mitre_limit=1.5)
    openings = openings[shapely.area(openings) >= min_area]
    if len(openings) < 2:
        return []
    # A residue of the morphological opening is a neck only if it touches two `openings`.
    residues = shapely.get_parts(shapely.difference(polygon, shapely.union_all(openings)))
    is_neck = shapely.dwithin(residues[:, None], openings, 0.01).sum(1) > 1
    overlaps = shapely.intersection(*openings[np.array(np.triu_indices(len(openings), 1))])
    cuts = shapely.buffer(np.concatenate([residues[is_neck], overlaps]), 0.1, join_style="mitre")
    parts = shapely.get_parts(shapely.difference(polygon, shapely.union_all(cuts)))
    return list(parts[shapely.area(parts) >= min_area])
