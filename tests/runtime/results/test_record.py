"""Inference of the geometry type from records."""

import pytest
from msgspec.structs import replace

from mapsam_runtime.model import GeometryStats, GeometryType
from mapsam_runtime.results.record import VectorOutput, infer_geometry_type, read_record
from tests.helpers import write_sheets


@pytest.fixture(scope="module")
def record(red_segmenter, tmp_path_factory):
    directory = tmp_path_factory.mktemp("record")
    return read_record(red_segmenter.segment(write_sheets(directory, 1)[0], directory).record)


@pytest.mark.parametrize(
    ("vector_suffixes", "label_type", "expected"),
    [
        ([], None, None),
        ([], GeometryType.LINES, GeometryType.LINES),
        (["polygons.gpkg", "polygons.geojson"], GeometryType.LINES, GeometryType.POLYGONS),
        (["polygons.gpkg", "lines.gpkg"], GeometryType.LINES, GeometryType.LINES),
        (["polygons.gpkg", "lines.gpkg"], None, None),
    ],
)
def test_infer_geometry_type_prefers_vectors_to_labels(
    record, vector_suffixes, label_type, expected
):
    records = [replace(record, vectors={suffix: VectorOutput("")}) for suffix in vector_suffixes]
    geometry_stats = label_type and GeometryStats(label_type, 1, 1, 1, 1, 1, 1)
    assert (
        infer_geometry_type(iter([*records, replace(record, geometry_stats=geometry_stats)]))
        is expected
    )
