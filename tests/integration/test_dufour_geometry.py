"""Resampling and vectorisation with a trained roads model, on sheets of the Dufour map."""

import sqlite3
from contextlib import closing

import msgspec
import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
from PIL import Image

import mapsam_edge
from tests.helpers import compute_iou, read_mask


@pytest.fixture(scope="module")
def segmenter(data_directory):
    return mapsam_edge.Segmenter(data_directory / "reference/student.mapsam")


def test_thin_network_vectors_are_within_mask(segmenter, data_directory, tmp_path):
    sheet_path = data_directory / "georeferenced/dufour.tif"
    assert_vectors_are_within_mask(segmenter, sheet_path, tmp_path, edge_tolerance=4)


@pytest.mark.real
def test_mapsam_vectors_are_within_mask(roads_bundle, data_directory, tmp_path):
    with rasterio.open(data_directory / "georeferenced/dufour.tif") as dataset:
        pixels = dataset.read(window=((0, 608), (0, 608)))  # 3 x 3 tiles
        profile = dataset.profile | {"height": 608, "width": 608}
    with rasterio.open(tmp_path / "dufour.tif", "w", **profile) as dataset:
        dataset.write(pixels)
    segmenter = mapsam_edge.Segmenter(roads_bundle)
    assert_vectors_are_within_mask(segmenter, tmp_path / "dufour.tif", tmp_path / "out", 1)


def assert_vectors_are_within_mask(segmenter, sheet_path, output_directory, edge_tolerance):
    with rasterio.open(sheet_path) as dataset:
        transform = dataset.transform
    # Gap closing is disabled, as it adds lines outside the mask.
    result = segmenter.segment(sheet_path, output_directory, vectors="lines", max_gap=0)
    mask = read_mask(result.mask)
    assert mask.mean() > 0.01
    contours = rasterio.features.shapes(mask.view(np.uint8), mask)
    foreground = shapely.union_all([shapely.geometry.shape(contour) for contour, _ in contours])
    for path in (result.vectors, mapsam_edge.vectorise(result.mask, "polygons")):
        # Read with SQLite, independently of GDAL. A 40-byte header precedes each WKB geometry.
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("select srs_id from gpkg_contents").fetchall() == [(21781,)]
            rows = database.execute("select geom, sheet, feature from roads").fetchall()
        assert {row[1:] for row in rows} == {("dufour.tif", "roads")}
        layer = shapely.union_all([shapely.from_wkb(row[0][40:]) for row in rows])
        layer = shapely.affinity.affine_transform(layer, (~transform).to_shapely())
        vertices = shapely.points(shapely.get_coordinates(layer))
        # A line end is extrapolated to the sheet's edge, possibly outside the mask.
        is_on_edge = shapely.box(0, 0, *mask.shape[::-1]).exterior.dwithin(vertices, 1e-3)
        assert (foreground.distance(vertices) <= np.where(is_on_edge, edge_tolerance, 1)).all()
    assert layer.buffer(1.01).contains(foreground)


def test_upsampled_sheet_has_same_iou_as_original(segmenter, data_directory, tmp_path, monkeypatch):
    image = Image.open(data_directory / "dufour-roads/val/49_1203.jpeg")
    label = Image.open(data_directory / "dufour-roads/annotation/val/49_1203.png")
    model = msgspec.structs.replace(segmenter.model, ppi=300)
    monkeypatch.setattr(segmenter.predictor, "model", model)
    ious = []
    for scale_factor in (1, 1.5):
        target_size = round(image.width * scale_factor), round(image.height * scale_factor)
        upsampled_image = image.resize(target_size, Image.Resampling.BICUBIC)
        upsampled_image.save(tmp_path / "s.tif", dpi=(300 * scale_factor,) * 2)
        actual = read_mask(segmenter.segment(tmp_path / "s.tif", tmp_path / "out").mask)
        expected = (
            np.asarray(label.convert("L").resize(target_size, Image.Resampling.BICUBIC)) > 127
        )
        ious.append(compute_iou(actual, expected))
    assert ious[0] > 0.3
    assert ious[1] == pytest.approx(ious[0], abs=0.01)
