import numpy as np
import pytest
from PIL import Image

import mapsam_edge
from mapsam_edge.evaluation.scorer import average_scores
from mapsam_runtime.errors import InputError
from tests.labels.label_helpers import write_dataset

PIXELS, MASK = np.full((64, 200, 3), 200, np.uint8), np.zeros((64, 200), bool)
PIXELS[:, :64] = PIXELS[20:40, 150:170] = 220, 20, 20  # The small square is a false positive.
MASK[:, :64] = True


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path, PIXELS, MASK)


def test_evaluate_scores_tiles_as_in_mapsam_paper(red_segmenter, dataset):
    actual = mapsam_edge.evaluate(red_segmenter, dataset, tiles=True)
    assert actual["tiles"] == 3 and actual["per_tile"]["iou"] == pytest.approx(1 / 3)
    false_positive_count = (red_segmenter.predict(PIXELS[None, :, 128:192]) > 0.5).sum()
    assert actual["iou"] == pytest.approx(4096 / (4096 + false_positive_count))
    assert (actual["empty_tiles"]["count"], actual["empty_tiles"]["marked"]) == (2, 1)


def test_evaluate_writes_plot_and_reports_unknown_provenance(red_segmenter, dataset):
    actual = mapsam_edge.evaluate(red_segmenter, dataset, picture=dataset / "errors.png")
    assert actual["is_test"] is None and actual["training_images"] == 0
    with Image.open(actual["picture"]) as plot:
        assert plot.format == "PNG"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"tolerance": 21}, r"--tolerance .*21"),
        ({"feature": "green"}, r"--feature .*red.*green"),
        ({"feature_colour": "grey"}, r"--feature-colour .*grey"),
        ({"line_width": 0}, r"--line-width .* 0\."),
        ({"area_layer": "regions"}, r"--area-layer regions"),
    ],
)
def test_evaluate_rejects_invalid_options(red_segmenter, dataset, options, pattern):
    with pytest.raises(InputError, match=pattern):
        mapsam_edge.evaluate(red_segmenter, dataset, **options)


def test_average_scores_keeps_only_common_keys():
    scores = [{"iou": 0.25, "shapes": {"pq": 1}}, {"iou": 0.75, "shapes": {"routes": 1}}]
    assert average_scores(scores) == {"iou": 0.5, "shapes": {}}
