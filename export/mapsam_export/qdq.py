"""Rewriting an ONNX graph so that its linear layers and convolutions run in INT8.

The result adds only standard operators (QuantizeLinear, DequantizeLinear), so it stays portable.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import Graph, Node, Value
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

from mapsam_runtime.arrays import Array

# Without VNNI, x86 CPUs add pairs of uint8 * int8 products in a saturating int16 (VPMADDUBSW).
# 2 * 255 * 63 fits in int16, so the result is the same on every CPU.
MAX_QUANTISED_WEIGHT = 63
SMOOTHING_ALPHA = 0.7  # SmoothQuant's migration strength, from activation ranges to weights
_MIN_CHANNELS = 16


@dataclass(frozen=True)
class ActivationStats:
    """Per-channel statistics of one activation over the calibration tiles."""

    minimum: Array
    maximum: Array
    mean: Array


def find_quantisable_layers(graph: Graph) -> dict[Value, list[Node]]:
    """Returns the layers with constant weights, grouped by their input activation."""
    layers: dict[Value, list[Node]] = {}
    for node in graph:
        if node.op_type in ("MatMul", "Conv"):
            activation, weight = node.inputs[:2]
            if activation and weight and weight.const_value is not None:
                shape = weight.const_value.shape.numpy()
                is_conv = node.op_type == "Conv"
                is_layer = len(shape) == 4 if is_conv else _find_bias_node(node) is not None
                if is_layer and min(shape[:2]) >= _MIN_CHANNELS:
                    layers.setdefault(activation, []).append(node)
    return layers


def quantise_graph(model: onnx_ir.Model, activation_stats: Mapping[str, ActivationStats]) -> None:
    editor = _GraphEditor(model.graph)
    for activation, layers in find_quantisable_layers(model.graph).items():
        quantise_layers = _quantise_convs if layers[0].op_type == "Conv" else _quantise_matmuls
        quantise_layers(editor, activation, layers, activation_stats[str(activation.name)])
    _quantise_input_conv(editor, model.graph)
    _quantise_output_sigmoid(editor, model.graph)
    RemoveUnusedNodesPass()(model)
    TopologicalSortPass()(model)


class _GraphEditor:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._value_count = graph, 0

    def add_constant(self, array: Any, dtype: type = np.float32) -> Value:
        tensor = onnx_ir.tensor(np.asarray(array, dtype))
        value = Value(name=self._create_name(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def add_node(self, op_type: str, *inputs: Value, **attributes: int) -> Value:
        node = onnx_ir.node(op_type, inputs, attributes, outputs=[Value(name=self._create_name())])
        self._graph.append(node)
        return node.outputs[0]

    def quantise_activation(self, activation: Value, scale: float, zero_point: int) -> Value:
        qdq_parameters = self.add_constant(scale), self.add_constant(zero_point, np.uint8)
        quantised_value = self.add_node("QuantizeLinear", activation, *qdq_parameters)
        return self.add_node("DequantizeLinear", quantised_value, *qdq_parameters)

    def quantise_weight(self, layer: Node, weight: Array, axis: int) -> Array:
        """Sets `layer`'s weight, scaled per channel of `axis`. Returns the dequantised weight."""
        reduced_axes = tuple(index for index in range(weight.ndim) if index != axis)
        max_magnitude = np.maximum(np.abs(weight).max(reduced_axes, keepdims=True), 1e-12)
        scale = max_magnitude / MAX_QUANTISED_WEIGHT
        int8_weight = np.round(weight / scale)
        constants = self.add_constant(int8_weight, np.int8), self.add_constant(scale.ravel())
        layer.replace_input_with(1, self.add_node("DequantizeLinear", *constants, axis=axis))
        return np.asarray(int8_weight * scale)

    def _create_name(self) -> str:
        self._value_count += 1
        return f"int8_{self._value_count}"


def _quantise_input_conv(editor: _GraphEditor, graph: Graph) -> None:
    """A convolution directly on the uint8 input needs only its weight quantised."""
    for cast in graph.inputs[0].consumers():
        if chain := _match_chain(cast, "Cast", "Transpose", "Conv"):
            scale, zero_point = editor.add_constant(1.0), editor.add_constant(0, np.uint8)
            pixels = editor.add_node("DequantizeLinear", graph.inputs[0], scale, zero_point)
            chain[1].replace_input_with(0, pixels)
            editor.quantise_weight(chain[2], _get_constant(chain[2].inputs[1]), axis=0)


def _quantise_output_sigmoid(editor: _GraphEditor, graph: Graph) -> None:
    """Rounds to uint8 directly after the sigmoid, so that the pixel shuffle moves only bytes."""
    for sigmoid in [node for node in graph if node.op_type == "Sigmoid"]:
        chain = _match_chain(sigmoid, "Sigmoid", "Transpose", "Reshape", "Transpose", "Reshape")
        if chain and (rounding_chain := _match_chain(chain[-1], "Reshape", "Mul", "Round", "Cast")):
            scale, zero_point = editor.add_constant(1 / 255), editor.add_constant(0, np.uint8)
            uint8_value = editor.add_node("QuantizeLinear", sigmoid.outputs[0], scale, zero_point)
            chain[1].replace_input_with(0, uint8_value)
            for node in chain[1:]:
                node.outputs[0].dtype = onnx_ir.DataType.UINT8
            rounding_chain[-1].replace_input_with(0, chain[-1].outputs[0])


def _match_chain(start_node: Node, *op_types: str) -> list[Node] | None:
    """Returns the single-consumer chain that begins at `start_node`, if it matches `op_types`."""
    chain = [start_node]
    while len(chain) < len(op_types):
        consumers = [node for node in chain[-1].outputs[0].consumers() if node.op_type != "Shape"]
        if len(consumers) != 1:
            return None
        chain += consumers
    return chain if tuple(node.op_type for node in chain) == op_types else None


def _get_constant(value: Value | None) -> Array:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def _find_bias_node(matmul: Node) -> Node | None:
    """Returns the Add node that adds a constant to the output of `matmul`."""
    consumers = matmul.outputs[0].consumers()
    if len(consumers) != 1 or consumers[0].op_type != "Add":
        return None
    bias = consumers[0].inputs[1]
    return consumers[0] if bias is not None and bias.const_value is not None else None


def _compute_smoothing(ranges: Array, weights: list[Array]) -> Array:
    """Returns the factors that divide the input channels and multiply their weights (axis 0)."""
    layer_maxima = [np.abs(weight).reshape(len(weight), -1).max(1) for weight in weights]
    weight_term = np.maximum(np.max(layer_maxima, 0), 1e-6) ** (1 - SMOOTHING_ALPHA)
    return np.asarray(np.maximum(ranges, 1e-3) ** SMOOTHING_ALPHA / weight_term)


def _quantise_matmuls(
    editor: _GraphEditor, activation: Value, layers: list[Node], stats: ActivationStats
) -> None:
    """A ViT has a few outlier channels, so each channel has its own scale and offset."""
    weights = [_get_constant(layer.inputs[1]) for layer in layers]  # (inputs, outputs)
    ranges = np.maximum(stats.maximum - stats.minimum, 1e-3)
    scale = _compute_smoothing(ranges, weights)
    scale *= (ranges / scale).max() / 255
    offset = 127.5 - (stats.maximum + stats.minimum) / 2 / scale
    scaled_input = editor.add_node("Mul", activation, editor.add_constant(1 / scale))
    shifted_input = editor.add_node("Add", scaled_input, editor.add_constant(offset))
    quantised_value = editor.quantise_activation(shifted_input, 1.0, 0)
    for layer, weight in zip(layers, weights, strict=True):
        layer.replace_input_with(0, quantised_value)
        rounded_weight = editor.quantise_weight(layer, weight * scale[:, None], axis=1)
        # The bias cancels the offset and the mean rounding error of the weights.
        bias_node, mean = _find_bias_node(layer), stats.mean.astype(np.float64)
        assert bias_node is not None
        bias = _get_constant(bias_node.inputs[1]) + mean @ weight
        bias -= (mean / scale + offset) @ rounded_weight
        bias_node.replace_input_with(1, editor.add_constant(bias))


def _quantise_convs(
    editor: _GraphEditor, activation: Value, layers: list[Node], stats: ActivationStats
) -> None:
    """Zero stays exactly representable, for the padding. ReLU outputs need no smoothing."""
    weights = [_get_constant(layer.inputs[1]) for layer in layers]  # (outputs, inputs, H, W)
    smoothing = np.ones_like(stats.minimum)
    if stats.minimum.min() < 0:
        magnitudes = np.maximum(stats.maximum, -stats.minimum)
        smoothing = _compute_smoothing(magnitudes, [weight.swapaxes(0, 1) for weight in weights])
        reciprocals = editor.add_constant(1 / smoothing[:, None, None])
        activation = editor.add_node("Mul", activation, reciprocals)
    minimum = min(0.0, (stats.minimum / smoothing).min())
    scale = float(max(1e-6, (stats.maximum / smoothing).max()) - minimum) / 255
    quantised_value = editor.quantise_activation(activation, scale, round(-minimum / scale))
    for layer, weight in zip(layers, weights, strict=True):
        layer.replace_input_with(0, quantised_value)
        smoothed_weight = weight * smoothing[:, None, None]
        weight_error = smoothed_weight - editor.quantise_weight(layer, smoothed_weight, axis=0)
        if len(layer.inputs) > 2:
            correction = weight_error.sum((2, 3)) @ (stats.mean / smoothing)
            bias = _get_constant(layer.inputs[2]) + correction
            layer.replace_input_with(2, editor.add_constant(bias))
