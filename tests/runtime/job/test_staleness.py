"""A run writes exactly the outputs that are missing or stale."""

import json
from functools import partial

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import tifffile

from mapsam_edge import infer, vectorise
from mapsam_runtime.backends.openvino import OpenVinoBackend
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.results.edits import EditedResultError
from tests.helpers import (
    GEOTRANSFORM,
    draw_sheet,
    get_statuses,
    list_files,
    read_mask,
    write_raster,
)

GEOREFERENCING = {"crs": "EPSG:21781", "transform": GEOTRANSFORM}


def write_scan(path, seed=0, **profile):
    return write_raster(path, draw_sheet(200, 200, seed)[0], **profile)


def write_pages(path, seeds):
    path.unlink(missing_ok=True)
    for seed in seeds:
        tifffile.imwrite(path, draw_sheet(200, 200, seed)[0], append=True, metadata=None)


def read_layer(path):
    _, _, geometries, (_, _, confidence, _) = pyogrio.raw.read(path)
    return shapely.from_wkb(geometries), confidence


def read_bounds(path):
    return shapely.total_bounds(read_layer(path)[0])


def fill_mask(path, value, rows=np.s_[:100]):
    with rasterio.open(path, "r+") as dataset:
        values = dataset.read(1)
        values[rows] = value
        dataset.write(values, 1)


@pytest.fixture
def sheet(tmp_path):
    return write_scan(tmp_path / "in/a.tif")


@pytest.fixture
def segment_sheet(red_segmenter, sheet, tmp_path):
    return partial(red_segmenter.segment, sheet, tmp_path / "out")


@pytest.fixture
def backend_calls(monkeypatch):
    calls, original_run = [], OpenVinoBackend.run

    def record_call(*arguments):
        calls.append(arguments)
        return original_run(*arguments)

    monkeypatch.setattr(OpenVinoBackend, "run", record_call)
    return calls


def test_written_lists_every_output_of_run(segment_sheet, tmp_path):
    actual = segment_sheet().written
    assert sorted(actual) == ["confidence.tif", "mask.tif", "preview.png", "review.jpg"]
    expected_files = sorted(f"a.tif.red.{suffix}" for suffix in [*actual, "record.json"])
    assert list_files(tmp_path / "out") == expected_files
    assert segment_sheet(vectors="lines").written == ["lines.gpkg"]
    assert segment_sheet(vectors="lines").written == []


def test_vectors_are_added_without_backend(
    red_segmenter, sheet, segment_sheet, tmp_path, backend_calls
):
    reference_result = red_segmenter.segment(sheet, tmp_path / "reference", vectors="polygons")
    segment_sheet()
    assert backend_calls
    backend_calls.clear()
    result = segment_sheet(vectors="polygons")
    assert result.status == "done" and not backend_calls
    geometries, confidence = read_layer(result.vectors)
    expected_geometries, expected_confidence = read_layer(reference_result.vectors)
    np.testing.assert_array_equal(geometries, expected_geometries)
    np.testing.assert_array_equal(confidence, expected_confidence)
    assert (confidence > 0.5).all()


def test_previews_are_added_without_backend(
    red_segmenter, sheet, segment_sheet, tmp_path, backend_calls
):
    expected = red_segmenter.segment(sheet, tmp_path / "reference").preview.read_bytes()
    assert segment_sheet(previews=False).preview is None
    assert not [
        file_name
        for file_name in list_files(tmp_path / "out")
        if file_name.endswith(("png", "jpg"))
    ]
    backend_calls.clear()
    assert segment_sheet().preview.read_bytes() == expected
    assert not backend_calls


def test_postprocessing_change_rewrites_only_vectors(segment_sheet):
    segment_sheet(vectors="polygons")
    assert segment_sheet(vectors="polygons", simplify=5).written == ["polygons.gpkg"]
    assert segment_sheet(vectors="polygons", simplify=5).status == "skipped"


def test_vectorise_output_is_tracked_in_record(sheet, segment_sheet):
    mask_path = segment_sheet().mask
    lines_path, polygons_path = vectorise(mask_path, "lines"), vectorise(mask_path, "polygons")
    assert segment_sheet(vectors="lines").status == "skipped"
    write_scan(sheet, seed=1)
    assert segment_sheet(vectors="lines").status == "done"
    assert lines_path.exists() and not polygons_path.exists()


def test_edited_mask_is_preserved_and_vectorised(segment_sheet):
    mask_path = segment_sheet(vectors="polygons").mask
    fill_mask(mask_path, 0)
    expected = mask_path.read_bytes()
    result = segment_sheet(vectors="polygons", probabilities=True)
    assert result.mask.read_bytes() == expected and result.probabilities.exists()
    assert read_bounds(result.vectors)[3] <= -100
    fill_mask(mask_path, 255)
    assert read_bounds(vectorise(mask_path, "polygons"))[3] == 0
    assert segment_sheet(overwrite=True).status == "done"
    assert not result.vectors.exists()  # The vectors were derived from the replaced mask.


@pytest.mark.parametrize("has_sheet_option", [False, True])
def test_vectorise_rejects_georeferencing_of_changed_scan(sheet, segment_sheet, has_sheet_option):
    mask_path, options = segment_sheet().mask, {"sheet": sheet} if has_sheet_option else {}
    write_scan(sheet, seed=1, **GEOREFERENCING)
    with pytest.raises(InputError, match="--sheet") as exc_info:
        vectorise(mask_path, "polygons", **options)
    assert exc_info.value.path == str(sheet)
    write_scan(sheet, **GEOREFERENCING)  # The original pixels, now georeferenced
    assert read_bounds(vectorise(mask_path, "polygons", **options))[0] >= 600_000


def test_shorter_rescan_deletes_surplus_pages_unless_edited(red_segmenter, sheet, tmp_path):
    output_directory = tmp_path / "out"
    write_pages(sheet, [0, 1, 2])
    last_mask_path = infer(red_segmenter, sheet, output_directory)[2].mask
    fill_mask(last_mask_path, 0)
    write_pages(sheet, [3])
    expected_files = set(list_files(output_directory))
    (result,) = infer(red_segmenter, sheet, output_directory)
    assert isinstance(result.exception, EditedResultError)
    assert result.exception.path == str(last_mask_path)
    assert expected_files <= set(list_files(output_directory))
    assert get_statuses(infer(red_segmenter, sheet, output_directory, overwrite=True)) == ["done"]
    assert not [file_name for file_name in list_files(output_directory) if "page" in file_name]


def test_zero_byte_mask_is_recomputed(segment_sheet):
    mask_path = segment_sheet().mask
    expected = read_mask(mask_path)
    mask_path.write_bytes(b"")
    assert segment_sheet().status == "done"
    np.testing.assert_array_equal(read_mask(mask_path), expected)


def test_truncated_mask_requires_overwrite(segment_sheet):
    mask_path = segment_sheet().mask
    expected = read_mask(mask_path)
    mask_path.write_bytes(mask_path.read_bytes()[:400])
    with pytest.raises(SheetError, match="--overwrite") as exc_info:
        segment_sheet()
    assert (exc_info.type, exc_info.value.path) == (SheetError, str(mask_path))
    assert segment_sheet(overwrite=True).status == "done"
    np.testing.assert_array_equal(read_mask(mask_path), expected)


def test_erased_mask_is_preserved_unless_overwrite(segment_sheet):
    mask_path = segment_sheet().mask
    expected = read_mask(mask_path)
    fill_mask(mask_path, 0, np.s_[:])
    assert segment_sheet().status == "skipped"
    assert segment_sheet(overwrite=True).status == "done"
    np.testing.assert_array_equal(read_mask(mask_path), expected)


def test_infer_recovers_from_any_missing_record_key(red_segmenter, sheet, segment_sheet):
    record_path = segment_sheet().record
    original_text = record_path.read_text()
    for section in ("input", "bundle", "settings", "pixels", "review", "scale"):
        for key in json.loads(original_text)[section]:
            record = json.loads(original_text)
            del record[section][key]
            record_path.write_text(json.dumps(record))
            assert infer(red_segmenter, sheet, record_path.parent)[0].error is None, key
    assert len(list(record_path.parent.glob("*.mask.tif"))) == 1


def test_record_suffix_cannot_delete_file_outside_output_directory(sheet, segment_sheet, tmp_path):
    record_path = segment_sheet().record
    (tmp_path / "out/a.tif.red.x").mkdir()
    record = json.loads(record_path.read_text())
    record["results"]["x/../../in/a.tif"] = record["input"]["sha256"]
    record_path.write_text(json.dumps(record))
    segment_sheet(overlap=20, overwrite=True)
    assert sheet.exists()


def test_rewritten_vectors_keep_explicit_georeferencing_source(segment_sheet, tmp_path):
    mask_path = segment_sheet().mask
    vectorise(mask_path, "polygons", sheet=write_scan(tmp_path / "copy.tif", **GEOREFERENCING))
    fill_mask(mask_path, 0)
    result = segment_sheet(vectors="polygons")
    assert result.status == "done" and read_bounds(result.vectors)[0] >= 600_000


def test_replacing_mask_deletes_its_overviews(sheet, segment_sheet):
    overview_path = write_raster(f"{segment_sheet().mask}.ovr", np.zeros((100, 100), np.uint8))
    write_scan(sheet, seed=1)
    segment_sheet()
    assert not overview_path.exists()
