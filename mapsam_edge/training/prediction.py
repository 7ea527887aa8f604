"""Adapters that run an in-memory network through the runtime's tiled inference."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from msgspec import structs
from torch import nn

from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_runtime.arrays import Array
from mapsam_runtime.backends.interface import Backend
from mapsam_runtime.backends.selection import BackendSelection
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME, GeometryType, Model
from mapsam_runtime.predictor import Predictor

# In logits. Networks slightly under-segment most lines.
_DEFAULT_THRESHOLDS = {GeometryType.LINES: -0.25, GeometryType.POLYGONS: 0.0}


def get_default_thresholds(model: Model) -> list[float]:
    return [_DEFAULT_THRESHOLDS[stats.geometry_type] for stats in model.geometry_stats]


def select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that is faster than FP32 on `device`, if there is one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def enable_autocast(device: torch.device) -> torch.autocast:
    dtype = select_autocast_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def create_predictor(network: nn.Module, model: Model) -> Predictor:
    return Predictor(Path("the network"), "", model, {}, BackendSelection(_Backend(network), {}))


def create_sheet_predictor(network: ThinUNet, model: Model) -> Predictor:
    """Return a predictor for full-scale scans, as the bundle would be. Modifies `network`."""
    network.shift_thresholds(get_default_thresholds(model))
    network = network.copy_with_downsampling(model.downsample_factor)
    network.fold_batch_norms()
    network.to(memory_format=torch.channels_last)
    tile_sizes = model.tiles.scale_by(model.downsample_factor)
    return create_predictor(network, structs.replace(model, tiles=tile_sizes))


class _Backend(Backend):
    name, precision, batch_pixels = "torch", "in training", 8 * 224 * 224

    def __init__(self, network: nn.Module) -> None:
        self._network = network

    def load(self) -> None:
        """Do nothing: the network is already in memory."""

    def run(self, inputs: Mapping[str, Array], output_names: Sequence[str]) -> dict[str, Array]:
        device = next(self._network.parameters()).device
        tiles = torch.from_numpy(inputs[INPUT_NAME]).to(device)
        with torch.no_grad(), enable_autocast(device):
            return {OUTPUT_NAME: self._network.eval()(tiles).float().cpu().numpy()}
