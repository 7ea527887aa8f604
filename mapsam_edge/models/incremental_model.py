"""The file in which the studio's processes share the incrementally trained network."""

from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from mapsam_edge.models.precision_recall import TolerantPrecisionRecall
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_runtime.files import atomic_write, read_file
from mapsam_runtime.model import Model

_METADATA_KEY = "about"  # A uint8 tensor that holds `ModelMetadata` as JSON
_FORMAT_VERSION = 1


class ModelMetadata(msgspec.Struct, frozen=True):
    model: Model
    dataset_key: str = msgspec.field(name="lessons")  # Identifies the latest training labels.
    region_count: int = msgspec.field(name="squares")
    step_count: int = msgspec.field(name="steps")  # Cumulative
    is_converged: bool = msgspec.field(name="is_rested")  # On the labels of `dataset_key`
    scores: dict[str, TolerantPrecisionRecall]  # By feature, on the validation regions
    validation_region_count: int = msgspec.field(name="held_back", default=0)
    format_version: int = _FORMAT_VERSION


def save_incremental_model(path: Path, weights: dict[str, Tensor], metadata: ModelMetadata) -> None:
    tensors = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    tensors[_METADATA_KEY] = torch.tensor(list(msgspec.json.encode(metadata)), dtype=torch.uint8)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors))


def load_incremental_model(path: Path) -> tuple[ThinUNet, ModelMetadata] | None:
    """Returns None if the file is missing, corrupt or incompatible; the studio then retrains."""
    try:
        tensors = safetensors.torch.load(read_file(path))
        metadata_json = tensors.pop(_METADATA_KEY).numpy().tobytes()
        metadata = msgspec.json.decode(metadata_json, type=ModelMetadata)
        network = ThinUNet(len(metadata.model.features))
        network.load_state_dict(tensors)
    except (OSError, KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        return None
    return (network, metadata) if metadata.format_version == _FORMAT_VERSION else None
