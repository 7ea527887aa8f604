"""Validation and resolution of per-sheet options."""

import pytest

from mapsam_runtime.errors import InputError
from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.options import Postprocessing, PostprocessingKeywords, SheetOptions


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("min_confidence", 1.5),
        ("max_gap", -1),
        ("white_level", 0),
        ("transformation", "order9"),
        ("crs", "EPSG:0"),
        ("vectors", "circles"),
        ("vector_format", "dxf"),
    ],
)
def test_sheet_options_error_names_option_and_value(keyword, value):
    with pytest.raises(InputError, match=f"--{keyword.replace('_', '-')} .*{value}"):
        SheetOptions(**{keyword: value})


def test_sheet_options_forward_every_postprocessing_keyword():
    option_values = dict.fromkeys(PostprocessingKeywords.__annotations__, 1)
    assert SheetOptions(**option_values).postprocessing == Postprocessing(**option_values)
    assert SheetOptions().postprocessing == Postprocessing()


def test_resolve_vectors_replaces_auto_with_geometry_type_of_labels():
    geometry_stats = GeometryStats(GeometryType.POLYGONS, 1, 1, 1, 1, 1, 1)
    options = SheetOptions(vectors=["auto", "lines", "polygons"])
    actual = options.resolve_vectors("blocks", geometry_stats).geometry_types
    assert actual == [GeometryType.POLYGONS, GeometryType.LINES]
    with pytest.raises(InputError, match=r"blocks.*--vectors"):
        options.resolve_vectors("blocks", None)
