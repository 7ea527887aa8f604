"""A model of two features, from the labels to the report, with each network architecture."""

import json

import numpy as np
import pytest

import mapsam_edge
from mapsam_edge.training import network_trainers
from mapsam_runtime.errors import InputError
from tests.helpers import (
    compute_iou,
    draw_two_feature_sheet,
    get_statuses,
    read_mask,
    run_cli,
    write_raster,
)


@pytest.fixture(scope="module", params=["thin", "MapSAM"])
def bundle(request, two_feature_labels, scan_directory, tmp_path_factory):
    if request.param == "MapSAM":
        return request.getfixturevalue("two_feature_bundle")
    path = tmp_path_factory.mktemp("model") / "two.mapsam"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(network_trainers, "CROP_SIZE", 96)  # Three times faster
        mapsam_edge.train(two_feature_labels, path, sheets=scan_directory, steps=80)
    return path


def test_export_requires_name_for_each_feature(two_feature_bundle, tmp_path):
    with pytest.raises(InputError, match=r"blue, red.*--feature"):
        mapsam_edge.export(two_feature_bundle.with_suffix(".pt"), tmp_path / "a", feature="one")


def test_evaluate_scores_each_feature(bundle, two_feature_labels, labelled_directory):
    segmenter = mapsam_edge.Segmenter(bundle)
    scores = mapsam_edge.evaluate(segmenter, two_feature_labels)
    ious = [scores["features"][name]["iou"] for name in ("blue", "red")]
    assert min(ious) > 0.7 and scores["iou"] == pytest.approx(np.mean(ious))
    with pytest.raises(InputError, match="blue or red"):
        mapsam_edge.evaluate(segmenter, labelled_directory)
    assert mapsam_edge.evaluate(segmenter, labelled_directory, feature="Red")["iou"] > 0.7


def test_backends_agree_and_preserve_feature_order(bundle):
    pixels, masks = draw_two_feature_sheet(30)
    tiles = np.stack([pixels[:64, :64], pixels[64:128, 64:128], pixels[-64:, -64:]])
    openvino = mapsam_edge.Segmenter(bundle, "openvino", "fp32")
    onnxruntime = mapsam_edge.Segmenter(bundle, "onnxruntime", "fp32")
    expected = openvino.predict(tiles)
    assert openvino.features == ["blue", "red"] and expected.shape == (3, 2, 64, 64)
    np.testing.assert_allclose(onnxruntime.predict(tiles), expected, atol=0.005)
    np.testing.assert_allclose(onnxruntime.predict(tiles[1:2]), expected[1:2], atol=0.005)
    assert ((expected[0, 1] > 0.5) == masks["red"][:64, :64]).mean() > 0.9


def test_infer_writes_separate_results_for_each_feature(bundle, tmp_path):
    pixels, masks = draw_two_feature_sheet(31, 300, 900)
    sheet, output_directory = write_raster(tmp_path / "s.tif", pixels), tmp_path / "out"
    process = run_cli("infer", "--engine", bundle, sheet, "-o", output_directory, "--json")
    results = {result["feature"]: result for result in map(json.loads, process.stdout.splitlines())}
    assert list(results) == ["blue", "red"]
    assert all(compute_iou(read_mask(results[name]["mask"]), masks[name]) > 0.7 for name in masks)

    red_mask_path = output_directory / "s.tif.red.mask.tif"
    expected = read_mask(red_mask_path)
    red_mask_path.unlink()
    blue_result = mapsam_edge.Segmenter(bundle).segment(sheet, output_directory)
    assert get_statuses([blue_result, *blue_result.further_features]) == ["skipped", "done"]
    np.testing.assert_array_equal(read_mask(red_mask_path), expected)
    assert mapsam_edge.report(output_directory).done == 2
