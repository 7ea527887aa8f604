import shutil

import numpy as np
import onnx
import openvino
import pytest
from onnx import helper, numpy_helper

from mapsam_export.quantisation import add_int8_graph, predict_masks, write_int8_graph
from mapsam_runtime.backends.check import MIN_MASK_IOU, compute_mask_iou
from mapsam_runtime.backends.openvino import OpenVinoBackend
from mapsam_runtime.bundle import Bundle
from tests.helpers import draw_sheet, list_files

CHANNEL_COUNT = 32


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return Bundle.open(shutil.copytree(tiny_bundle, tmp_path / "copy.mapsam"))


def write_summing_graph(path, op_type):
    """Writes one layer whose weights are all 1, and returns the shape of its input."""
    weight = np.ones((CHANNEL_COUNT, CHANNEL_COUNT), np.float32)
    if op_type == "Conv":
        shape, weight = (1, CHANNEL_COUNT, 8, 8), weight[..., None, None]
        nodes = [helper.make_node("Conv", ["x", "weight", "bias"], ["y"])]
    else:
        shape = 1, 64, CHANNEL_COUNT
        nodes = [
            helper.make_node("MatMul", ["x", "weight"], ["product"]),
            helper.make_node("Add", ["product", "bias"], ["y"]),
        ]
    inputs, outputs = ([helper.make_tensor_value_info(name, 1, shape)] for name in "xy")
    constants = {"weight": weight, "bias": np.zeros(CHANNEL_COUNT, np.float32)}
    initialisers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "sum", inputs, outputs, initialisers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return shape


def assert_products_fit_int16(graph_path):
    """A CPU without VNNI adds two products of a uint8 activation and a weight in an int16."""
    tensors = map(numpy_helper.to_array, onnx.load(graph_path).graph.initializer)
    max_weight = max(np.abs(t.astype(int)).max() for t in tensors if t.dtype == np.int8)
    assert 2 * 255 * max_weight <= np.iinfo(np.int16).max


@pytest.mark.parametrize("op_type", ["Conv", "MatMul"])
def test_int8_layer_does_not_saturate_on_largest_products(tmp_path, op_type):
    fp32_path, int8_path = tmp_path / "fp32.onnx", tmp_path / "int8.onnx"
    ones = np.ones(write_summing_graph(fp32_path, op_type), np.float32)
    write_int8_graph(fp32_path, int8_path, np.concatenate([0 * ones, ones]))
    assert_products_fit_int16(int8_path)  # Detects the overflow on a CPU with VNNI too.
    model = openvino.Core().compile_model(int8_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(model(ones)[0], CHANNEL_COUNT, rtol=0.01)


def test_mapsam_int8_graph_is_kept_and_cannot_saturate(tiny_bundle):
    assert Bundle.open(tiny_bundle).has_variant("int8")
    assert_products_fit_int16(tiny_bundle / "encoder.int8.onnx")


def test_convolutional_int8_graph_agrees_with_fp32_on_real_tiles(
    data_directory, reference_outputs, tmp_path
):
    bundle = Bundle.open(data_directory / "reference" / "student.mapsam")
    (stage,), tiles = bundle.stages, reference_outputs["tiles"]
    int8_path = tmp_path / "int8.onnx"
    write_int8_graph(bundle.get_graph_path(stage, "fp32"), int8_path, tiles[2::6])
    assert_products_fit_int16(int8_path)
    stage.graphs["int8"] = str(int8_path)
    masks = {}
    for precision in ("fp32", "int8"):
        backend = OpenVinoBackend(bundle, "openvino", precision, None)
        backend.load()
        masks[precision] = predict_masks(backend, tiles[::3])
    assert compute_mask_iou(masks["int8"], masks["fp32"]) >= MIN_MASK_IOU["int8"]


def test_add_int8_graph_needs_enough_foreground(bundle):
    sample_tiles = np.stack([draw_sheet(64, 64, seed)[0] for seed in range(12)])
    (bundle.path / bundle.stages[0].graphs.pop("int8")).unlink()
    summary = add_int8_graph(bundle, sample_tiles, np.zeros((12, 1, 64, 64), bool))
    assert "5,000" in summary and "--samples" in summary
    assert not bundle.has_variant("int8")


def test_add_int8_graph_removes_graph_that_disagrees(bundle):
    sample_tiles = np.stack([draw_sheet(64, 64, seed)[0] for seed in range(12)])
    summary = add_int8_graph(bundle, sample_tiles, np.ones((12, 1, 64, 64), bool))
    assert str(MIN_MASK_IOU["int8"]) in summary
    assert not bundle.has_variant("int8")
    assert not any("int8" in name for name in list_files(bundle.path))
