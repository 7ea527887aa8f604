import numpy as np
import pytest
import shapely

from mapsam_edge.evaluation.geometry_metrics import match_lines, match_polygons


def score_lines(*coordinate_lists):
    """Score predicted lines against one horizontal label of 400 px."""
    label_lines = np.array([shapely.LineString([(0, 0), (400, 0)])])
    predicted_lines = np.array([*map(shapely.LineString, coordinate_lists)], object)
    return match_lines(predicted_lines, label_lines).scores


def test_match_polygons_computes_panoptic_quality():
    foreground = np.zeros((100, 200), bool)
    foreground[10:50, 10:50] = foreground[10:50, 60:100] = foreground[10:50, 110:150] = True
    foreground[80:85, 10:15] = True  # Below MIN_COMPONENT_AREA
    polygons = [
        shapely.box(10, 10, 50, 40),  # IoU 0.75
        shapely.box(60, 10, 150, 50),  # Spans two components, and matches neither.
        shapely.box(180, 80, 183, 83),  # False positive
    ]
    assert match_polygons(np.array(polygons), foreground).scores == {"pq": 0.75 / ((3 + 3) / 2)}
    assert match_polygons(np.empty(0, object), foreground).scores == {"pq": 0}


def test_match_lines_accepts_only_small_offsets():
    assert score_lines([(0, 5), (400, 5)]) == {"routes": 1, "length_on_labels": pytest.approx(1)}
    assert score_lines([(0, 12), (400, 12)]) == {"routes": 0, "length_on_labels": 0}
    assert score_lines() == {"routes": 0, "length_on_labels": 0}


def test_match_lines_rejects_routes_across_gap():
    # 2/9 of the point pairs at least 100 px apart are in one half; discretisation raises the ratio.
    actual = score_lines([(0, 0), (199, 0)], [(201, 0), (400, 0)])
    assert actual["routes"] == pytest.approx(0.25, abs=0.05)


def test_match_lines_counts_false_positive_length():
    actual = score_lines([(0, 0), (200, 0)], [(200, 0), (400, 0)], [(0, 50), (400, 50)])
    assert actual == {"routes": 1, "length_on_labels": pytest.approx(0.5)}


def test_match_lines_rejects_longer_routes():
    assert score_lines([(0, 0), (198, 0), (200, 100), (202, 0), (400, 0)])["routes"] < 0.35
