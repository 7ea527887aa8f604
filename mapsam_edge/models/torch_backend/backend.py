"""The PyTorch backend: FP16, a custom kernel and CUDA graphs on a GPU, else FP32 on the CPU."""

import copy
import importlib.util
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from mapsam_edge.models.checkpoint import load_checkpoint, restore_network
from mapsam_edge.models.devices import check_gpu
from mapsam_edge.models.mapsam.network import STAGES, MapSam
from mapsam_edge.models.pretrained import load_base
from mapsam_edge.models.torch_backend.streams import EagerStream, GraphStream
from mapsam_export.stages import run_stages
from mapsam_export.synthetic_map import draw_check_tiles
from mapsam_runtime.arrays import Array
from mapsam_runtime.backends.cuda import kernel
from mapsam_runtime.backends.selection import load_and_check, start_first_available
from mapsam_runtime.backends.streams import StreamBackend
from mapsam_runtime.errors import BackendError, BackendErrorReason, InputError
from mapsam_runtime.files import hash_file
from mapsam_runtime.model import INPUT_NAME, TileSizes
from mapsam_runtime.predictor import Predictor


def run_attention_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask_logits: Tensor, head_count: int, double_softmax: bool
) -> Tensor:
    """`compute_masked_attention` for FP16 tensors on the GPU, in one kernel launch."""
    inputs = [tensor.contiguous() for tensor in (q, k, v, mask_logits)]
    output = torch.empty_like(inputs[0])
    device_pointers = [tensor.data_ptr() for tensor in (*inputs, output)]
    dimensions = len(q), head_count, q.shape[1], k.shape[1]
    stream = torch.cuda.current_stream().cuda_stream
    kernel.launch_kernel(device_pointers, *dimensions, double_softmax, stream)
    return output


class TorchBackend(StreamBackend):
    name, stages, version = "torch", STAGES, torch.__version__

    def __init__(
        self, network: MapSam, precision: str, on_gpu: bool, max_batch_size: int = 32
    ) -> None:
        """`network` has DoRA merged, is in FP32 on the CPU, and is not modified."""
        self._network, self.precision, self._on_gpu = network, precision, on_gpu
        self.device = torch.cuda.get_device_name() if on_gpu else "CPU"
        self.accepts_device_arrays = on_gpu
        self.is_optimised = on_gpu and precision == "fp16"  # Custom kernel and `torch.compile`
        tile_sizes = TileSizes.from_fixed_size(network.config.scanned_tile_size)
        self.configure_batches(tile_sizes, max_batch_size)

    def rebuild(self) -> bool:
        """Reload without the custom kernel and `torch.compile`, whose toolchain may be missing."""
        if not self.is_optimised:
            return False
        self.is_optimised = False
        self.load()
        return True

    def load(self) -> None:
        network = self._network
        if self._on_gpu or self.precision == "fp16":
            network = copy.deepcopy(network)
        if self.precision == "fp16":
            network.to_half()
        self.modules = dict(network.to("cuda" if self._on_gpu else "cpu").named_children())
        if self.is_optimised:
            if network.supports_kernel and kernel.get_load_error() is None:
                network.decoder.masked_attention_function = run_attention_kernel
            if importlib.util.find_spec("triton"):  # Required by `torch.compile`; not on Windows
                compiled_encoder = torch.compile(network.encoder, dynamic=False)
                self.modules["encoder"] = cast(nn.Module, compiled_encoder)
        self.create_streams()

    def create_streams(self) -> None:
        self.streams = [EagerStream(self.modules)]
        if self._on_gpu:
            torch.cuda.empty_cache()
            self.streams = [GraphStream(self.modules) for _ in range(2)]

    def synchronise_device(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def compute_check_tensors(self) -> dict[str, Array]:
        """Return the check tiles, and each stage's outputs for them in FP32 on the CPU."""
        tiles = torch.from_numpy(draw_check_tiles(self._network.config.scanned_tile_size))
        expected = run_stages(STAGES, dict(self._network.named_children()), {INPUT_NAME: tiles})
        return {name: tensor.numpy() for name, tensor in expected.items()}


def open_checkpoint(
    path: Path, base_path: Path | None, precision: str, thread_count: int | None
) -> Predictor:
    if precision not in ("auto", "fp16", "fp32"):
        message = f"a checkpoint runs in fp16 or fp32; export it to use --precision {precision}."
        raise InputError(message, path=path)
    checkpoint = load_checkpoint(path)
    network = restore_network(path, checkpoint, load_base(base_path))
    network.encoder.merge_dora()
    if thread_count:
        torch.set_num_threads(thread_count)
    start_functions = {"fp16": _start_gpu_backend, "fp32": _start_cpu_backend}
    factories = {
        f"torch {backend_precision}": partial(start_backend, network)
        for backend_precision, start_backend in start_functions.items()
        if precision in ("auto", backend_precision)
    }
    selection = start_first_available(path, factories)
    return Predictor(path, hash_file(path), checkpoint.model, checkpoint.training, selection)


def _start_gpu_backend(network: MapSam) -> TorchBackend:
    check_gpu()
    backend = TorchBackend(network, "fp16", on_gpu=True)
    if failure := load_and_check(backend, backend.compute_check_tensors()):
        raise BackendError(failure, BackendErrorReason.CHECK_FAILED)
    return backend


def _start_cpu_backend(network: MapSam) -> TorchBackend:
    """FP32 on the CPU is the reference, so it is not checked."""
    backend = TorchBackend(network, "fp32", on_gpu=False, max_batch_size=1)
    backend.load()
    return backend
