"""Post-training quantisation: adds an INT8 graph to a bundle if its masks match the FP32 masks."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx_ir
import openvino

from mapsam_export.onnx_export import save_graph
from mapsam_export.qdq import ActivationStats, find_quantisable_layers, quantise_graph
from mapsam_runtime.arrays import Mask, Pixels, to_probabilities
from mapsam_runtime.backends.check import MIN_MASK_IOU, compute_mask_iou, find_check_failure
from mapsam_runtime.backends.openvino import OpenVinoBackend
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME

SAMPLE_TILE_COUNT = 36
MAX_CALIBRATION_TILES = 12
MIN_FOREGROUND_PIXELS = 5000  # In the validation tiles, so that a 2% difference is significant


def predict_masks(backend: OpenVinoBackend, tiles: Pixels) -> Mask:
    return to_probabilities(backend.run({INPUT_NAME: tiles}, [OUTPUT_NAME])[OUTPUT_NAME]) > 0.5


def add_int8_graph(bundle: Bundle, sample_tiles: Pixels, fp32_masks: Mask) -> str:
    """Splits `sample_tiles` into calibration and validation sets. Returns a summary message."""
    ranked_indices = fp32_masks.sum((1, 2, 3)).argsort(kind="stable")[::-1]  # By area, descending
    stride = max(2, len(sample_tiles) // MAX_CALIBRATION_TILES)
    calibration_indices = ranked_indices[1::stride][:MAX_CALIBRATION_TILES]
    validation_indices = np.setdiff1d(ranked_indices, calibration_indices)
    expected = fp32_masks[validation_indices]
    if expected.sum() < MIN_FOREGROUND_PIXELS or not len(calibration_indices):
        return (
            f"skipped, as the validation tiles have {expected.sum():,} foreground pixels and "
            f"{MIN_FOREGROUND_PIXELS:,} are required; pass more --samples"
        )
    try:
        backend = OpenVinoBackend(bundle, "openvino", "int8", None)
    except BackendError as error:
        return f"skipped, as {error}"
    stage = next(stage for stage in bundle.stages if stage.is_compute_heavy)
    # White margins are common, and lie outside the value range of most samples.
    tiles = np.concatenate([sample_tiles[calibration_indices], np.full_like(sample_tiles[:1], 255)])
    stage.graphs["int8"] = f"{stage.name}.int8.onnx"
    int8_path = bundle.get_graph_path(stage, "int8")
    write_int8_graph(bundle.get_graph_path(stage, "fp32"), int8_path, tiles)

    backend.load()
    iou = _compute_min_iou(predict_masks(backend, sample_tiles[validation_indices]), expected)
    failure = find_check_failure(backend, bundle.load_check_tensors())
    summary = f"mask IoU {iou:.4f} on {len(validation_indices)} held-out tiles"
    if iou >= MIN_MASK_IOU["int8"] and not failure:
        return f"kept, with {summary}"
    del backend, stage.graphs["int8"]
    for path in bundle.path.glob(f"{int8_path.name}*"):
        path.unlink()
    return "discarded, as " + (failure or f"the {summary} is below {MIN_MASK_IOU['int8']}")


def _compute_min_iou(actual: Mask, expected: Mask) -> float:
    """The minimum of the pooled IoU and of the IoU of each feature with enough foreground."""
    feature_indices = np.flatnonzero(expected.sum((0, 2, 3)) >= MIN_FOREGROUND_PIXELS)
    ious = [compute_mask_iou(actual[:, index], expected[:, index]) for index in feature_indices]
    return min([compute_mask_iou(actual, expected), *ious])


def write_int8_graph(fp32_path: Path, int8_path: Path, calibration_tiles: Pixels) -> None:
    model = onnx_ir.load(fp32_path)
    quantise_graph(model, _collect_stats(fp32_path, model.graph, calibration_tiles))
    save_graph(model, int8_path)


def _collect_stats(path: Path, graph: onnx_ir.Graph, tiles: Pixels) -> dict[str, ActivationStats]:
    channel_axes = {
        str(activation.name): 1 if layers[0].op_type == "Conv" else -1
        for activation, layers in find_quantisable_layers(graph).items()
    }
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape([1, *tiles.shape[1:]])
    model.add_outputs(list(channel_axes))
    compiled_model = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request, tile_stats = compiled_model.create_infer_request(), defaultdict(list)
    for tile in tiles:
        outputs = request.infer(tile[None], share_outputs=True)
        for name, channel_axis in channel_axes.items():
            values = outputs[name]
            axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis % values.ndim)
            tile_stats[name].append([values.min(axes), values.max(axes), values.mean(axes)])
    activation_stats = {}
    for name, stats_rows in tile_stats.items():
        minima, maxima, means = np.swapaxes(stats_rows, 0, 1)
        activation_stats[name] = ActivationStats(minima.min(0), maxima.max(0), means.mean(0))
    return activation_stats
