"""The checks and timings of the masked cross-attention kernel, for `benchmarks.gpu`."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

from mapsam_edge.inference.diagnostics import measure_median_seconds
from mapsam_edge.models.mapsam.attention import compute_masked_attention
from mapsam_edge.models.torch_backend.backend import run_attention_kernel
from mapsam_runtime.backends.cuda import plugin
from tests.kernels.reference import compute_reference_attention, generate_cases

REPOSITORY_ROOT = Path(__file__).parents[1]
MAX_ERROR = 5e-3


def build_kernel(build_directory):
    library_path = build_directory / "libmapsam_kernels.so"
    flags = ["-O3", "-lineinfo", "-arch=native", "-shared", "-Xcompiler", "-fPIC"]
    source_path = REPOSITORY_ROOT / "kernels/masked_attention.cu"
    subprocess.run(["nvcc", *flags, source_path, "-o", library_path], check=True)
    os.environ["MAPSAM_EDGE_KERNELS"] = str(library_path)


def measure_gpu_seconds(function, device, repeat_count=20):
    """Time one call of `function` as part of a CUDA graph, which excludes Python's overhead."""
    if device == "cpu":
        return measure_median_seconds(function, 1)
    function(), function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeat_count):
            function()
    return measure_median_seconds(lambda: (graph.replay(), torch.cuda.synchronize())) / repeat_count


def measure_max_error(attention_function, device="cuda"):
    errors = []
    for *arrays, head_count in generate_cases():
        tensors = [torch.from_numpy(array).to(device) for array in arrays]
        for double_softmax in (False, True):
            actual = attention_function(*tensors, head_count, double_softmax).cpu().numpy()
            expected = compute_reference_attention(*arrays, head_count, double_softmax)
            errors.append(np.abs(actual - expected).max())
    return float(np.max(errors))


def run_plugin(queries, keys, values, mask_logits, head_count, double_softmax):
    import tensorrt_lean as trt

    field_values = [np.int32([head_count]), np.int32([double_softmax])]
    fields = [
        trt.PluginField(name, value, trt.PluginFieldType.INT32)
        for name, value in zip(plugin.FIELD_NAMES, field_values, strict=True)
    ]
    plugin_instance = plugin.register_plugin(trt).create_plugin(
        "attention", trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME
    )
    tensors = [queries, keys, values, mask_logits, torch.empty_like(queries)]
    descriptors = [trt.PluginTensorDesc() for _ in tensors]
    for descriptor, tensor in zip(descriptors, tensors, strict=True):
        descriptor.dims = trt.Dims(tuple(tensor.shape))
    pointers = [tensor.data_ptr() for tensor in tensors]
    stream = torch.cuda.current_stream().cuda_stream
    plugin_instance.enqueue(descriptors[:4], descriptors[4:], pointers[:4], pointers[4:], 0, stream)
    return tensors[4]


def check_kernel(options):
    device = options.device
    attention_function = compute_masked_attention if options.is_dry_run else run_attention_kernel
    error = measure_max_error(attention_function, device)
    yield "Kernel: maximum error against FP64", error, options.get_pass_status(error < MAX_ERROR)
    for batch_size in (1, options.batch):
        q, k, v = (
            torch.randn(batch_size, token_count, 128, device=device).half()
            for token_count in (7, 1024, 1024)
        )
        arguments = (q, k, v, torch.randn(batch_size, 1024, device=device), 8, True)
        kernel_seconds, pytorch_seconds = (
            measure_gpu_seconds(partial(function, *arguments), device)
            for function in (attention_function, compute_masked_attention)
        )
        speedup, row_name = pytorch_seconds / kernel_seconds, f"Kernel, batch {batch_size}"
        yield f"{row_name}: microseconds", 1e6 * kernel_seconds, None
        yield f"{row_name}: speedup over PyTorch", speedup, options.get_pass_status(speedup >= 3)


def check_sanitizer(options):
    sanitizer_path = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    script = (
        "from benchmarks.gpu import gpu_kernel as k; k.measure_max_error(k.run_attention_kernel)"
    )
    # PyTorch's caching allocator would hide an out-of-bounds read.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [sanitizer_path, "--error-exitcode=9", sys.executable, "-c", script]
    exit_status = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment).returncode
    yield "compute-sanitizer: exit status", exit_status, exit_status == 0


def check_plugin(options):
    error = measure_max_error(run_plugin)
    yield "Plugin's enqueue: maximum error against FP64", error, error < MAX_ERROR
