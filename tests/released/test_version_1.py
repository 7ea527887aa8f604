"""Files of format version 1, written by commit 6a45270. Never regenerate version-1.zip."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mapsam_edge
from mapsam_runtime.files import hash_json
from tests.helpers import get_statuses, list_files

ORIGINAL_ROOT = "/srv/archive"


@pytest.fixture
def archive(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-1.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("engine", ["blobs.pt", "blobs.mapsam"])
def test_models_reproduce_stored_predictions(archive, engine):
    segmenter = mapsam_edge.Segmenter(archive / engine, precision="fp32", base=archive / "base.pth")
    expected = np.load(archive / "answers.npz")  # The stored name of the predictions file
    assert (segmenter.feature, segmenter.model.ppi) == ("blobs", 400)
    actual = segmenter.predict(expected["tiles"])
    # The stored predictions are the bundle's. PyTorch breaks ties among prompt points differently.
    np.testing.assert_allclose(actual, expected["probabilities"], atol=0.003)


def test_bundle_hash_is_unchanged(archive):
    expected = "dad62b57c3c65f5819281c8543e5bfe0376a8bbcfe6a8d6db42376ce7b39b352"
    assert mapsam_edge.Segmenter(archive / "red.mapsam").sha256 == expected


def test_bundle_hash_covers_stored_fields_only(archive):
    path = archive / "red.mapsam/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["model"]["metres_per_pixel"]  # Simulates a field that a newer version added.
    expected = hash_json({key: manifest[key] for key in ("model", "stages", "source", "files")})
    path.write_text(json.dumps(manifest | {"sha256": expected}))
    assert mapsam_edge.Segmenter(path.parent).sha256 == expected


@pytest.mark.parametrize("is_moved", [False, True])
def test_infer_skips_stored_results_and_keeps_their_paths(archive, is_moved):
    results_directory = archive / "results"
    if not is_moved:
        for path in results_directory.rglob("*.json"):
            path.write_text(path.read_text().replace(ORIGINAL_ROOT, archive.as_posix()))
    expected_files = list_files(results_directory)
    inputs = [archive / "scans/b.tif", archive / "scans/box 1", archive / "scans/box 2"]
    results = mapsam_edge.infer(archive / "red.mapsam", inputs, results_directory)
    assert get_statuses(results) == ["skipped"] * 3
    assert list_files(results_directory) == expected_files


def test_report_reads_records_and_failure_record(archive):
    report = mapsam_edge.report(archive / "results")
    assert (report.done, report.failed) == (4, 1)
    (failure_path,) = (archive / "results/.failures").iterdir()
    expected = json.loads(failure_path.read_text())["error"].removeprefix(f"{ORIGINAL_ROOT}/scans/")
    assert expected in report.table.read_text("utf-8-sig")
