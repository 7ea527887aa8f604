"""The stored keys and the validation of model metadata."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapsam_runtime.errors import InputError
from mapsam_runtime.model import (
    MAX_FEATURES,
    GeometryStats,
    GeometryType,
    Model,
    Stage,
    TileSizes,
    sanitise_feature_name,
    validate_feature_names,
)

STORED_MODEL = """{
    "features": ["roads"], "tiles": {"smallest": 32, "largest": 768, "step": 16, "overlap": 64},
    "ppi": 400.0, "metres_per_pixel": 2.5, "reduction": 2,
    "forms": [{"kind": "lines", "width": 1.0, "size": 2.0, "smallest": 3.0, "smallest_hole": 4.0,
               "neck": 5.0, "wall_tolerance": 6.0}]
}"""
STORED_STAGE = """{
    "name": "network", "inputs": ["a"], "outputs": ["b"], "graphs": {"fp32": "network.onnx"},
    "heavy": true, "unchecked": ["b"], "in_levels": true
}"""
ROAD_STATS = GeometryStats(GeometryType.LINES, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0)


@pytest.mark.parametrize(
    ("stored_json", "expected"),
    [
        (STORED_MODEL, Model(("roads",), TileSizes(32, 768, 16, 64), 400.0, 2.5, 2, (ROAD_STATS,))),
        (STORED_STAGE, Stage("network", ["a"], ["b"], {"fp32": "network.onnx"}, True, ["b"], True)),
    ],
    ids=["model", "stage"],
)
def test_struct_round_trips_with_stored_keys(stored_json, expected):
    content = json.loads(stored_json)
    assert msgspec.convert(content, type(expected)) == expected
    assert json.dumps(msgspec.to_builtins(expected)) == json.dumps(content)


def test_geometry_stats_scale_lengths_linearly_and_areas_quadratically():
    expected = GeometryStats(GeometryType.LINES, 2.0, 8.0, 12.0, 16.0, 10.0, 12.0)
    assert ROAD_STATS.scale_by(2) == expected
    assert ROAD_STATS.scale_by(0.1).simplify_tolerance == 1.0


@pytest.mark.parametrize(
    "features",
    [["a/b"], [""], ["a" * 61], ["Roads", "roads"], list(map(str, range(MAX_FEATURES + 1)))],
)
def test_validate_feature_names_rejects_invalid_names(features):
    with pytest.raises(InputError) as exc_info:
        validate_feature_names(features, option=None)
    assert "--feature" not in str(exc_info.value)


@given(st.text(max_size=80))
def test_sanitise_feature_name_returns_valid_name(text):
    validate_feature_names([sanitise_feature_name(text)])


@given(st.integers(1, 1000))
def test_round_up_size_returns_smallest_valid_size(length):
    expected = next(size for size in range(32, 2000, 16) if size >= length)
    assert TileSizes(32, 768, 16, 64).round_up_size(length) == expected
