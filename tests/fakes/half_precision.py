"""A CPU backend that executes the FP16 graphs with every intermediate tensor stored in FP16.

Products are accumulated in FP32 and then rounded, as on tensor cores. ONNX Runtime would instead
remove the rounding between nodes, which would hide an overflow.
"""

import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional

from mapsam_runtime.backends.interface import CpuBackend


def _define_operator(op_type, function):
    """Implements `op_type` in PyTorch, as NumPy's FP16 arithmetic takes minutes per tile."""

    def run_operator(self, *arrays, **attributes):
        tensors = [torch.as_tensor(x) if x.flags.writeable else torch.tensor(x) for x in arrays]
        output_dtype = tensors[0].dtype
        if output_dtype.is_floating_point:
            tensors = [tensor.float() for tensor in tensors]
        return (function(*tensors, **attributes).to(output_dtype).numpy(),)

    return type(op_type, (OpRun,), {"op_domain": "", "_run": run_operator})


def _apply_layer_norm(x, weight, bias, epsilon, **_):
    return functional.layer_norm(x, weight.shape, weight, bias, epsilon)


def _apply_conv(x, weight, bias=None, *, strides, pads, **_):
    return functional.conv2d(x, weight, bias, list(strides), list(pads[:2]))


class Cast(OpRun):
    op_domain = ""

    def _run(self, x, to, **_):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
        return (torch.tensor(x).to(getattr(torch, dtype.name)).numpy(),)


_OPERATORS = [
    _define_operator("Add", torch.add),
    _define_operator("Mul", torch.mul),
    _define_operator("Div", torch.div),
    _define_operator("Erf", torch.erf),
    _define_operator("MatMul", torch.matmul),
    _define_operator("Softmax", lambda x, axis: x.softmax(int(axis))),
    _define_operator("LayerNormalization", _apply_layer_norm),
    _define_operator("Conv", _apply_conv),
    Cast,
]


class HalfPrecisionBackend(CpuBackend):
    name, precision = "simulated", "fp16"

    def __init__(self, bundle):
        self._bundle, self.stages = bundle, bundle.stages

    def load(self):
        self._evaluators = {
            stage.name: ReferenceEvaluator(
                onnx.load(self._bundle.get_graph_path(stage, "fp16")), new_ops=_OPERATORS
            )
            for stage in self.stages
        }

    def run_stage(self, stage, inputs, worker_index):
        return self._evaluators[stage.name].run(list(stage.outputs), inputs)
