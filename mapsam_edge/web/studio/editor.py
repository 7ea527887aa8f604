"""Label edits (add, erase, undo, complete a region), and geometries suggested by a model."""

from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
import shapely

from mapsam_edge.labels.formats.studio import compute_perceptual_hash
from mapsam_edge.project.label_store import LabelEdit, LabelStore
from mapsam_edge.project.project import Feature
from mapsam_edge.project.snapshot import AnnotationRegion, LabelSnapshot
from mapsam_edge.training.split import should_hold_out_region
from mapsam_edge.web.studio.sheet_view import Prediction, SheetView, expand_window
from mapsam_edge.web.studio.tile_cache import assemble_window
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import GeometryType
from mapsam_runtime.options import Postprocessing
from mapsam_runtime.vectors.layer import vectorise_array

_MAX_UNDO_DEPTH = 200
_CONTEXT_MARGIN = 96  # Pixels of context on each side of a region, for vectorisation
_CLIP_MARGIN = 4  # Pixels. The parts of a polygon in adjacent regions must overlap to be merged.
_TOLERANCE_RANGE = 1.5, 5.0  # Pixels. Suggestions are simplified to have few vertices.
_TOLERANCE_PER_WIDTH = 0.04  # As a fraction of the feature's median width
MIN_LIVE_CONFIDENCE = 0.75  # For suggestions of the incremental model
# The class of a geometry of each type, and the function that measures its size
_GEOMETRY_TRAITS = {
    GeometryType.LINES: (shapely.LineString, shapely.length),
    GeometryType.POLYGONS: (shapely.Polygon, shapely.area),
}


class LabelEditor:
    def __init__(self, store: LabelStore) -> None:
        self._store = store
        self._undo_stacks: defaultdict[tuple[str, int], deque[LabelEdit]] = defaultdict(
            lambda: deque(maxlen=_MAX_UNDO_DEPTH)
        )

    def apply_edit(
        self,
        region: AnnotationRegion,
        removals: Sequence[tuple[str, int]],
        additions: Sequence[tuple[Feature, shapely.Geometry, int | None]],
    ) -> list[int]:
        """Return the new fids. `additions` holds (feature, geometry, replaced fid or None)."""
        parts = [
            (feature.name, part, replaced_fid)
            for feature, geometry, replaced_fid in additions
            for part in _extract_valid_parts(geometry, feature)
        ]
        if not parts and not removals:
            raise InputError("The geometry's length or area is under 1 pixel; draw a larger shape.")
        edit = self._store.apply_edit(region.page, removals, parts)
        self._undo_stacks[region.page.name, region.fid].append(edit)
        return [row["fid"] for _, row in edit.added]

    def erase_area(
        self, region: AnnotationRegion, feature: Feature, polygon: shapely.Polygon
    ) -> None:
        polygon = shapely.make_valid(polygon, method="structure")
        labels = self._store.read_snapshot().find_region_geometries(region, feature)
        if not (labels := [label for label in labels if label.geometry.intersects(polygon)]):
            raise InputError(f"The area to erase intersects no geometry of {feature.name}.")
        remainders = [
            (feature, shapely.make_valid(label.geometry) - polygon, label.fid) for label in labels
        ]
        self.apply_edit(region, [(feature.name, label.fid) for label in labels], remainders)

    def can_undo(self, region: AnnotationRegion) -> bool:
        return bool(self._undo_stacks.get((region.page.name, region.fid)))

    def undo_edit(self, region: AnnotationRegion) -> None:
        if self.can_undo(region):
            self._store.undo_edit(self._undo_stacks[region.page.name, region.fid].pop())

    def complete_region(self, region: AnnotationRegion, view: SheetView) -> None:
        snapshot = self._store.read_snapshot()
        if not snapshot.features:
            raise InputError("The project has no features; add a feature first.")
        is_new = region.perceptual_hash is None  # The split is assigned on the first completion.
        self._store.update_region(  # The keyword arguments are stored column names.
            region,
            finished_for=", ".join(feature.name for feature in snapshot.features),
            held_back=should_hold_out_region(region, snapshot) if is_new else region.is_validation,
            look=compute_perceptual_hash(view.read_pixels(region.window)),
        )


def _extract_valid_parts(geometry: shapely.Geometry, feature: Feature) -> list[shapely.Geometry]:
    """Return the single parts that have the feature's type and measure at least one pixel."""
    geometry_class, measure_size = _GEOMETRY_TRAITS[feature.geometry_type]
    geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, geometry_class) and measure_size(part) >= 1]


def suggest_geometries(
    region: AnnotationRegion,
    feature: Feature,
    prediction: Prediction,
    snapshot: LabelSnapshot,
    min_confidence: float,
) -> list[shapely.Geometry]:
    """Vectorise `prediction` in `region`, excluding geometries that are already labelled."""
    window = expand_window(region.window, _CONTEXT_MARGIN, region.page.shape)
    probabilities = assemble_window(window, lambda *index: prediction.read_probabilities(0, *index))
    median_width = stats.width if (stats := prediction.geometry_stats) else 0
    tolerance = float(np.clip(_TOLERANCE_PER_WIDTH * median_width, *_TOLERANCE_RANGE))
    postprocessing = Postprocessing(simplify=tolerance, keep_frame=True)
    vector_batch = vectorise_array(probabilities, feature.geometry_type, stats, postprocessing)
    geometries = vector_batch.geometries[vector_batch.confidence >= min_confidence]
    offset = np.array([window.left, window.top])
    geometries = shapely.make_valid(shapely.transform(geometries, lambda points: points + offset))
    clip_polygon = region.outline.buffer(_CLIP_MARGIN, join_style="mitre")
    # Simplified again, because vectorisation does not simplify highly irregular outlines.
    geometries = shapely.simplify(shapely.intersection(geometries, clip_polygon), tolerance)
    labels = snapshot.find_region_geometries(region, feature)
    label_union = shapely.union_all([shapely.make_valid(label.geometry) for label in labels])
    if feature.geometry_type is GeometryType.LINES:
        label_union = label_union.buffer(feature.line_width)
    _, measure_size = _GEOMETRY_TRAITS[feature.geometry_type]
    parts = [part for geometry in geometries for part in _extract_valid_parts(geometry, feature)]
    return [
        part
        for part in parts
        if measure_size((part & region.outline) - label_union) > measure_size(part) / 2
    ]
