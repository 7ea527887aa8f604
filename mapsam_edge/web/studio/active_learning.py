"""Selects the next region to label: by texture diversity at first, then by model uncertainty."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import shapely

from mapsam_edge.inputs.patches import sample_windows
from mapsam_edge.web.studio.sheet_view import window_to_polygon
from mapsam_runtime.arrays import Array, Pixels
from mapsam_runtime.errors import InputError, MapSamError
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.results.uncertainty import compute_interior_uncertainty
from mapsam_runtime.sheets.source import ReadOptions, Sheet, Source, Window
from mapsam_runtime.tiling.pipeline import predict_image
from mapsam_runtime.tiling.scale import select_scale

_POOL_PIXEL_COUNT = 40e6
_MAX_SHEET_COUNT = 60
_SCORED_PIXEL_COUNT = 15e6  # Per proposal
_POOL_TIMEOUT_SECONDS = 3
_MARGIN_FRACTION = 0.04  # Of each side of a sheet; excludes the collar and the scanner bed

type RegionOutlines = Sequence[tuple[str, int, shapely.Geometry]]  # URI, page number and outline


@dataclass(eq=False)
class Candidate:
    sheet: Sheet
    window: Window
    pixels: Pixels
    texture_descriptor: Array
    uncertainty: float = 0.0
    scored_at_index: int = -1  # The index of the proposal for which `uncertainty` was computed
    is_proposed: bool = False

    def is_unused(self, regions: RegionOutlines) -> bool:
        interior = window_to_polygon(self.window, inset=1)
        page_key = self.sheet.source.uri, self.sheet.page
        outlines = [outline for uri, page, outline in regions if (uri, page) == page_key]
        return not self.is_proposed and not any(map(interior.intersects, outlines))


class ActiveLearningSampler:
    """Fills its candidate pool in a thread, and can propose from an incomplete pool."""

    def __init__(
        self, sources: Sequence[Source], region_size: int, seed: int | None = None
    ) -> None:
        self.region_size, self._rng = region_size, np.random.default_rng(seed)
        self.candidates: list[Candidate] = []
        self._proposal_count = 0
        self._error_message = f"No candidate of {region_size} px remains; select a region manually."
        self.ready_event, self.is_cancelled = threading.Event(), False
        threading.Thread(target=self._fill_pool, args=(sources,), daemon=True).start()

    def propose_candidate(self, regions: RegionOutlines, predictor: Predictor | None) -> Candidate:
        """Return a candidate that was not proposed before and does not overlap `regions`."""
        self.ready_event.wait(_POOL_TIMEOUT_SECONDS)
        while True:
            is_pool_ready, pool = self.ready_event.is_set(), self.candidates
            if candidates := [candidate for candidate in pool if candidate.is_unused(regions)]:
                break
            if is_pool_ready:
                raise InputError(self._error_message)
            self.ready_event.wait(0.2)
        if predictor is None:
            scores = self._score_novelty(candidates)
        else:
            scores = self._score_uncertainty(candidates, predictor)
        # Sheets differ in colour and symbology, so sheets with fewer regions score higher.
        uri_counts = Counter(uri for uri, _, _ in regions)
        region_counts = [uri_counts[candidate.sheet.source.uri] for candidate in candidates]
        best_candidate = candidates[np.argmax(scores / np.sqrt(1 + 2 * np.array(region_counts)))]
        best_candidate.is_proposed = True
        self._proposal_count += 1
        return best_candidate

    def _score_novelty(self, candidates: list[Candidate]) -> Array:
        """Score textures that are common in the pool and distant from the used textures."""
        pool = candidates + [other for other in self.candidates if other not in candidates]
        textures = np.array([candidate.texture_descriptor for candidate in pool])
        gradients = textures[: len(candidates), -1]
        textures = (textures - textures.mean(0)) / (textures.std(0) + 1e-6)
        distances = np.linalg.norm(textures[: len(candidates), None] - textures, axis=2)
        min_distances = distances[:, len(candidates) :].min(1, initial=distances.max())
        coverage_gains = (min_distances - distances[:, : len(candidates)]).clip(0).sum(1)
        scores: Array = coverage_gains * (gradients > 0.2 * np.quantile(gradients, 0.9))
        return scores

    def _score_uncertainty(self, candidates: list[Candidate], predictor: Predictor) -> Array:
        """Rescore one batch: the most uncertain candidates, then the least recently scored."""
        batch_size = math.ceil(_SCORED_PIXEL_COUNT / self.region_size**2)
        top_count = batch_size // 4
        ranked_candidates = sorted(candidates, key=lambda candidate: -candidate.uncertainty)
        stale_candidates = sorted(ranked_candidates[top_count:], key=attrgetter("scored_at_index"))
        batch = ranked_candidates[:top_count] + stale_candidates[: batch_size - top_count]
        for candidate in batch:
            candidate.scored_at_index, candidate.uncertainty = self._proposal_count, 0.0
            with suppress(MapSamError):
                scale = select_scale(candidate.sheet, predictor.model, SheetOptions())
                stride = max(1, round(2 * predictor.model.downsample_factor / scale.mean))
                prediction = predict_image(predictor, candidate.pixels, scale)[::stride, ::stride]
                candidate.uncertainty = compute_interior_uncertainty(prediction)
        return np.array([candidate.uncertainty * (candidate in batch) for candidate in candidates])

    def _fill_pool(self, sources: Sequence[Source]) -> None:
        pool_size = round(_POOL_PIXEL_COUNT / self.region_size**2)
        sheet_count = min(len(sources), _MAX_SHEET_COUNT)
        try:
            for index in self._rng.permutation(len(sources))[: 5 * _MAX_SHEET_COUNT]:
                if len(self.candidates) >= pool_size or self.is_cancelled:
                    break
                try:
                    self._add_candidates(sources[index], math.ceil(pool_size / sheet_count))
                except MapSamError as error:
                    self._error_message = self._error_message if self.candidates else str(error)
        finally:
            self.ready_event.set()

    def _add_candidates(self, source: Source, max_crop_count: int) -> None:
        sheet = source.open_page(1 + int(self._rng.integers(source.page_count)), ReadOptions())
        crops = sample_windows(
            sheet, self.region_size, max_crop_count, self._rng, margin_fraction=_MARGIN_FRACTION
        )
        self.candidates = self.candidates + [
            Candidate(sheet, window, crop.pixels, _compute_descriptor(crop.pixels))
            for window, crop in crops
            if crop.valid_mask is None or crop.valid_mask.mean() > 0.5
        ]


def _compute_descriptor(pixels: Pixels) -> Array:
    """Describe texture by grey quantiles, chroma statistics and gradients from coarse to fine."""
    subsampled_pixels = pixels[::2, ::2].astype(np.float32)
    grey = subsampled_pixels.mean(2)
    chroma = (subsampled_pixels - grey[..., None]).reshape(-1, 3)
    gradients = [
        np.abs(grey - np.roll(grey, shift, axis)).mean() for shift in (16, 4, 1) for axis in (0, 1)
    ]
    quantiles = np.quantile(grey, [0.05, 0.5, 0.95])
    return np.array([*quantiles, *chroma.mean(0), chroma.std(), *gradients])
