"""The full-size bundle: every backend against the MapSAM authors' outputs, and its GPU graphs."""

import importlib.util
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch.nn import functional

import mapsam_edge
from mapsam_export.synthetic_map import draw_map
from mapsam_runtime.backends.check import MIN_MASK_IOU
from mapsam_runtime.backends.cuda import plugin
from mapsam_runtime.backends.cuda.builder import EngineBuilder
from mapsam_runtime.backends.cuda.targets import Target
from mapsam_runtime.backends.selection import CANDIDATES, create_backend, start_backend
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason
from tests.fakes.half_precision import HalfPrecisionBackend
from tests.helpers import REPOSITORY_ROOT, compute_iou

pytestmark = pytest.mark.real

# TensorRT is not in the dev extra, as it cannot be loaded together with TensorRT-RTX.
CANDIDATES_BY_NAME = {
    str(candidate): candidate
    for candidate in CANDIDATES
    if candidate.name != "tensorrt" or importlib.util.find_spec("tensorrt")
}
SKIP_PREFIXES = {
    BackendErrorReason.NO_GPU: "no GPU",
    BackendErrorReason.UNSUPPORTED_GPU: "no GPU",  # Such as TensorRT-RTX on an H100
    BackendErrorReason.UNSUPPORTED_CPU: "unsupported CPU",
}
if sys.platform == "darwin" or sys.version_info >= (3, 15):  # The GPU libraries have no wheels.
    SKIP_PREFIXES[BackendErrorReason.NOT_INSTALLED] = "platform"
LOGIT_TOLERANCE = {"torch fp32": 0.0002, "openvino fp32": 0.001, "onnxruntime fp32": 0.001}
MAX_IOU_LOSS = 0.003  # Against the labels
# A CPU takes seconds per tile, so it runs all 63 reference tiles only with --full-conformance.
# Tile 29 is a map tile with an empty coarse mask, and tile 62 is blank.
EXACT_TILE_INDICES = [2, 29, 62]
REDUCED_PRECISION_TILE_INDICES = [0, 2, 9, 25, 43, 55, 29, 62]  # The six with the most foreground


def load_backend(backend_name, bundle_path):
    if backend_name == "torch fp32":
        checkpoint_path = REPOSITORY_ROOT / "examples" / "roads.pth"
        return mapsam_edge.Segmenter(checkpoint_path, precision="fp32").predictor.backend
    bundle = Bundle.open(bundle_path)
    if backend_name == "simulated fp16":
        backend = HalfPrecisionBackend(bundle)
    else:
        backend = create_backend(bundle, CANDIDATES_BY_NAME[backend_name], None)
    if backend.is_checked_on_every_start:  # A GPU backend's check also selects its fallbacks.
        return start_backend(bundle, CANDIDATES_BY_NAME[backend_name])
    backend.load()
    return backend


@pytest.mark.parametrize("backend_name", ["torch fp32", "simulated fp16", *CANDIDATES_BY_NAME])
def test_backend_matches_reference_outputs(
    backend_name, roads_bundle, reference_outputs, is_full_conformance
):
    try:
        backend = load_backend(backend_name, roads_bundle)
    except BackendError as error:
        if error.reason not in SKIP_PREFIXES:
            raise
        pytest.skip(f"{SKIP_PREFIXES[error.reason]}: {error}")
    if is_full_conformance or backend.batch_sizes[-1] > 1:  # Only GPU backends run batches.
        tile_indices = slice(None)
    elif backend.precision in ("int8", "bf16"):
        tile_indices = REDUCED_PRECISION_TILE_INDICES
    else:
        tile_indices = EXACT_TILE_INDICES
    expected = {key: array[tile_indices] for key, array in reference_outputs.items()}
    output_names = ["taps", "coarse", "points", "probabilities"]  # Stored tensor names
    actual = backend.run({"tiles": expected["tiles"]}, output_names)
    assert all(np.isfinite(tensor).all() for tensor in actual.values())

    # The authors' code always predicts background in the last row and column.
    actual_masks, expected_masks, labels = (
        masks[:, :223, :223]
        for masks in (actual["probabilities"][:, 0] > 0.5, expected["mask"], expected["labels"])
    )
    assert compute_iou(actual_masks, expected_masks) >= MIN_MASK_IOU[backend.precision]
    assert compute_iou(actual_masks, labels) >= compute_iou(expected_masks, labels) - MAX_IOU_LOSS

    if backend_name in LOGIT_TOLERANCE:
        decoder_inputs = actual | {"points": expected["points"].astype(np.float32)[:, None]}
        del decoder_inputs["probabilities"]
        actual_logits = backend.run(decoder_inputs, ["logits"])["logits"][:, 0]
        assert np.abs(actual_logits - expected["logits"]).max() <= LOGIT_TOLERANCE[backend_name]
        # The selected points must have the same coarse logits; tied points may differ.
        coarse_logits = torch.from_numpy(expected["coarse"])[None]
        upsampled_logits = functional.interpolate(coarse_logits, 512, mode="bilinear")[0].numpy()
        batch_indices = np.arange(len(upsampled_logits))[:, None]
        actual_scores, expected_scores = (
            upsampled_logits[batch_indices, points[..., 1], points[..., 0]]
            for points in (actual["points"][:, 0].astype(int), expected["points"].astype(int))
        )
        np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-4)


@pytest.fixture(scope="module")
def cpu_precision(roads_bundle):
    """A named precision avoids the speed comparison of "auto", which runs ten more tiles."""
    return "int8" if Bundle.open(roads_bundle).has_variant("int8") else "fp32"


def test_evaluate_reaches_iou_on_real_sheet(roads_bundle, cpu_precision, data_directory, tmp_path):
    for subdirectory, suffix in (("test", "jpeg"), ("annotation/test", "png")):
        (tmp_path / subdirectory).mkdir(parents=True)
        image_path = data_directory / "dufour-roads" / subdirectory / f"39_1202.{suffix}"
        with Image.open(image_path) as image:
            image.crop((0, 0, 416, 416)).save(tmp_path / subdirectory / "crop.png")  # 2 x 2 tiles
    segmenter = mapsam_edge.Segmenter(roads_bundle, "openvino", cpu_precision)
    assert mapsam_edge.evaluate(segmenter, tmp_path)["iou"] >= 0.823  # 0.832 in FP32


@pytest.mark.full_conformance
@pytest.mark.timeout(1800)
def test_evaluate_reaches_iou_on_test_set(roads_bundle, data_directory):
    assert mapsam_edge.evaluate(roads_bundle, data_directory / "dufour-roads")["iou"] >= 0.525


def test_prediction_is_independent_of_batch_and_thread_count(roads_bundle, cpu_precision):
    pixels, road_mask = draw_map(224, 448, road_count=1, seed=1)
    tiles, expected_masks = (np.stack(np.split(array, 2, axis=1)) for array in (pixels, road_mask))
    segmenters = {
        thread_count: mapsam_edge.Segmenter(
            roads_bundle, "openvino", cpu_precision, threads=thread_count
        )
        for thread_count in (1, 2)
    }
    probabilities = segmenters[2].predict(tiles)
    assert compute_iou(probabilities > 0.5, expected_masks) > 0.5
    np.testing.assert_array_equal(segmenters[1].predict(tiles[1:])[0], probabilities[1])


@pytest.mark.skipif(sys.platform == "darwin", reason="platform: TensorRT-RTX has no macOS wheel")
def test_encoder_engine_has_twelve_fused_attentions(roads_bundle):
    import tensorrt_rtx as trt

    messages = []

    class RecordingLogger(trt.ILogger):
        def log(self, severity, message):
            messages.append(message)

    bundle = Bundle.open(roads_bundle)
    builder = EngineBuilder(bundle, Target("tensorrt-rtx", 89))
    encoder, *other_stages = bundle.stages
    plan = builder.build_plan(encoder, RecordingLogger())
    assert 170e6 < len(plan) < 250e6  # 87 million weights of two bytes
    fused_layers = re.findall(r"Name: (_gemm_mha_v2\w*), LayerType", "\n".join(messages))
    assert len(set(fused_layers)) == 12
    assert all(len(builder.build_plan(stage)) for stage in other_stages)


@pytest.mark.skipif(sys.platform != "linux", reason="platform: tensorrt-lean is installed on Linux")
def test_plugin_creator_matches_graph_nodes(roads_bundle):
    # A subprocess, as two TensorRT libraries cannot be loaded into one process.
    script = """
import sys, numpy as np, onnx, tensorrt_lean as trt
from mapsam_runtime.backends.cuda.plugin import register_plugin
register_plugin(trt)
graph = onnx.load(sys.argv[1], load_external_data=False).graph
for node in (node for node in graph.node if node.domain):
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    version, namespace = (attributes.pop(f"plugin_{k}").decode() for k in ("version", "namespace"))
    creator = trt.get_plugin_registry().get_creator(node.op_type, version, namespace)
    assert {field.name for field in creator.field_names} == attributes.keys()
    values = {name: np.int32([value]) for name, value in attributes.items()}
    fields = trt.PluginFieldCollection(
        [trt.PluginField(name, value, trt.PluginFieldType.INT32) for name, value in values.items()]
    )
    plugin = creator.create_plugin("x", fields, trt.TensorRTPhase.RUNTIME)
    assert isinstance(plugin, trt.IPluginV3) and plugin.num_outputs == len(node.output)
    serialised_fields = plugin.clone().get_fields_to_serialize()
    print(len(node.input), {field.name: int(field.data[0]) for field in serialised_fields})
"""
    command = [sys.executable, "-c", script, roads_bundle / f"decoder.{plugin.VARIANT}.onnx"]
    process = subprocess.run(command, capture_output=True, text=True)
    expected = ["4 {'heads': 8, 'double_softmax': 1}"] * 2
    assert process.stdout.splitlines() == expected, process.stderr


def test_fp16_graphs_keep_normalisation_softmax_and_argmax_in_fp32(roads_bundle):
    expected_op_types, actual_op_types = {"LayerNormalization", "Softmax", "ArgMax"}, set()
    for path in roads_bundle.glob("*.fp16.onnx"):
        graph = onnx.load(path, load_external_data=False).graph
        element_types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        assert onnx.TensorProto.FLOAT16 in element_types.values()
        for node in graph.node:
            if node.op_type in expected_op_types:
                actual_op_types.add(node.op_type)
                assert element_types[node.input[0]] == onnx.TensorProto.FLOAT, node.name
    assert actual_op_types == expected_op_types
