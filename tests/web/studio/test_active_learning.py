import numpy as np
import pytest
import shapely

from mapsam_edge.web.studio.active_learning import ActiveLearningSampler
from mapsam_runtime.errors import InputError
from mapsam_runtime.sheets.factory import create_source
from tests.helpers import draw_sheet, write_raster


@pytest.fixture
def sampler(tmp_path):
    """The three candidates are blank, textured and uncertain, from left to right."""
    pixels = np.full((128, 512, 3), 200, np.uint8)
    pixels[:, 192:320] = draw_sheet(128, 128)[0]
    pixels[:, 364:] = 150, 75, 75  # Probability 0.5
    source = create_source(write_raster(tmp_path / "a.tif", pixels))
    sampler = ActiveLearningSampler([source], 128, seed=0)
    sampler.ready_event.wait()
    return sampler


def test_sampler_prefers_texture_then_uncertainty_and_never_repeats(sampler, red_segmenter):
    predictors = None, red_segmenter.predictor, None
    left_offsets = [
        sampler.propose_candidate([], predictor).window.left for predictor in predictors
    ]
    assert 100 < left_offsets[0] < 256 and left_offsets[1] > 320 and len(set(left_offsets)) == 3
    with pytest.raises(InputError):
        sampler.propose_candidate([], None)


def test_sampler_excludes_existing_regions_of_same_page(sampler):
    uri = sampler.candidates[0].sheet.source.uri
    regions = [(uri, 1, shapely.box(192, 0, 512, 128)), (uri, 2, shapely.box(0, 0, 512, 128))]
    assert sampler.propose_candidate(regions, None).window.left < 100
