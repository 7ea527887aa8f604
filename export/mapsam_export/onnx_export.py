"""Exporting one stage of a network as an ONNX graph."""

import copy
import hashlib
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnxscript import opset18
from torch import Tensor, nn

from mapsam_runtime.arrays import Array
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.model import Stage

OPSET = 18  # TensorRT 10.3 supports LayerNormalization (17) but not Attention (23).


def export_stage(
    bundle: Bundle, stage: Stage, variant: str, module: nn.Module, tensors: Mapping[str, Tensor]
) -> None:
    """Writes the graph and adds it to `stage.graphs`. Other variants share the "fp32" weights.

    The batch axis is dynamic; so are height and width unless the model's tile size is fixed.
    """
    stage.graphs[variant] = f"{stage.name}.{variant}.onnx"
    graph_path, tile_sizes = bundle.get_graph_path(stage, variant), bundle.model.tiles
    dynamic_shapes = [{0: torch.export.Dim("batch", min=1)} for _ in stage.inputs]
    if not tile_sizes.is_fixed:
        step = tile_sizes.step
        step_range = {"min": tile_sizes.smallest // step, "max": tile_sizes.largest // step}
        for axis, name in ((1, "rows"), (2, "columns")):
            dynamic_shapes[0][axis] = step * torch.export.Dim(name, **step_range)
    if stage.has_uint8_output:
        module = _Uint8Output(module)
    attention_operator = torch.ops.aten.scaled_dot_product_attention.default
    with suppress_exporter_warnings():
        program = torch.onnx.export(
            module.eval(),
            tuple(tensors[name] for name in stage.inputs),
            input_names=list(stage.inputs),
            output_names=list(stage.outputs),
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET,
            custom_translation_table={attention_operator: _translate_attention},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Removes stack traces, which contain local file paths.
    _move_shape_nodes_after_cast(program.model.graph)
    if variant == "fp32":
        save_graph(program.model, graph_path)
    else:
        _share_weights(program.model, onnx_ir.load(bundle.get_graph_path(stage, "fp32")))
        onnx_ir.save(program.model, graph_path)


def _move_shape_nodes_after_cast(graph: onnx_ir.Graph) -> None:
    """TensorRT accepts uint8 only as the input of a Cast, so Shape nodes read the Cast's output."""
    for tiles in (value for value in graph.inputs if value.dtype == onnx_ir.DataType.UINT8):
        consumers = list(tiles.consumers())
        if (cast := next((node for node in consumers if node.op_type == "Cast"), None)) is None:
            continue
        if graph[0] is not cast:
            graph.remove(cast)
            graph.insert_before(graph[0], cast)
        for node in consumers:
            if node.op_type == "Shape":
                node.replace_input_with(0, cast.outputs[0])


def _share_weights(model: onnx_ir.Model, fp32_model: onnx_ir.Model) -> None:
    """Replaces large FP16 weights with casts of the FP32 file's, which a backend folds on load."""
    fp32_tensors = {}
    for value in fp32_model.graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, onnx_ir.ExternalTensor) and tensor.dtype == onnx_ir.DataType.FLOAT:
            fp32_tensors[_hash_weight(torch.tensor(tensor.numpy()).half().numpy())] = tensor
            tensor.release()  # Windows cannot move a memory-mapped file.
    graph = model.graph
    for value in list(graph.initializers.values()):
        assert value.const_value is not None
        if (tensor := fp32_tensors.get(_hash_weight(value.const_value.numpy()))) is None:
            continue
        fp32_value = onnx_ir.Value(name=f"{value.name}.fp32", const_value=copy.copy(tensor))
        graph.register_initializer(fp32_value)
        cast = onnx_ir.node("Cast", [fp32_value], {"to": onnx_ir.DataType.FLOAT16})
        graph.insert_before(graph[0], cast)
        value.replace_all_uses_with(cast.outputs[0])
        del graph.initializers[str(value.name)]


def _hash_weight(weight: Array) -> tuple[object, ...]:
    return weight.dtype, weight.shape, hashlib.sha256(np.ascontiguousarray(weight).data).digest()


class _Uint8Output(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tiles: Tensor) -> Tensor:
        probabilities: Tensor = self.network(tiles)
        return (probabilities * 255).round().to(torch.uint8)


def save_graph(model: onnx_ir.Model, path: Path) -> None:
    """Stores the weights as external data, which backends can memory-map."""
    onnx_ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=16384)


def _translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Emits unscaled attention as the three nodes that TensorRT fuses, with an FP32 softmax."""
    assert scale == 1.0
    op: Any = opset18
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    weights = op.Softmax(op.Cast(scores, to=onnx_ir.DataType.FLOAT), axis=-1)
    return op.MatMul(op.Cast(weights, to=value.dtype), value)


@contextmanager
def suppress_exporter_warnings() -> Iterator[None]:
    """The exporter's warnings concern its internals, and a successful run must print none."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
