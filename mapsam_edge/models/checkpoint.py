"""Checkpoints in this package's format and the MapSAM authors', and restoring their networks."""

import io
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from mapsam_edge.models.mapsam.config import NetworkConfig, SamConfig
from mapsam_edge.models.mapsam.network import MapSam
from mapsam_edge.models.pretrained import SAM_VIT_B_HASH, SamBase
from mapsam_edge.models.weights import find_weight_mismatch, read_tensor_file
from mapsam_runtime.arrays import Pixels
from mapsam_runtime.cache import get_cache_directory, read_cache, write_cache
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import atomic_write, hash_file
from mapsam_runtime.model import GeometryStats, Model, TileSizes, sanitise_feature_name

FORMAT = "mapsam-edge checkpoint"
FORMAT_VERSION = 2
MAX_SIZE = 2048  # Pixels, for both the tile size and the input size

_DORA_KEY = re.compile(r"image_encoder\.blocks\.(\d+)\.attn\.qkv\.(m|lora_A|lora_B)_([qv])")
_HEAD_KEY = re.compile(r"spgen([123]?)\.hint\.(.+)")
_DORA_NAMES = {"m": "magnitude", "lora_A": "a", "lora_B": "b", "q": "query", "v": "value"}


class Checkpoint(msgspec.Struct, frozen=True):
    """The fine-tuned weights and their metadata. The base model's weights are not included."""

    config: NetworkConfig
    weights: dict[str, Tensor]
    features: tuple[str, ...]
    base_sha256: str | None = None
    ppi: float | None = None
    metres_per_pixel: float | None = None
    samples: Pixels | None = None  # uint8 RGB (N, H, W, 3) training tiles, from `train --samples`
    training: dict[str, Any] = msgspec.field(default_factory=dict)
    geometry_stats: tuple[GeometryStats, ...] = msgspec.field(name="forms", default=())

    @property
    def model(self) -> Model:
        tile_sizes = TileSizes.from_fixed_size(self.config.scanned_tile_size)
        scale_fields = self.ppi, self.metres_per_pixel, self.config.downsample_factor
        return Model(self.features, tile_sizes, *scale_fields, self.geometry_stats)

    def save(self, path: Path) -> None:
        metadata = msgspec.structs.replace(self, weights={}, samples=None)
        content = msgspec.to_builtins(metadata, enc_hook=float) | {  # `float` for NumPy scalars
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "weights": self.weights,
            "samples": None if self.samples is None else torch.from_numpy(self.samples),
        }
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(content, file)


def load_checkpoint(
    path: Path, *, input_size: int | None = None, tile_size: int | None = None
) -> Checkpoint:
    """Reads either format. Only the upstream format needs `input_size` and `tile_size`."""
    content = read_tensor_file(path, "checkpoint")
    if content.get("format") != FORMAT:
        return _convert_upstream_checkpoint(path, content, input_size, tile_size)
    if content.get("format_version") not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path}: this checkpoint has format {content.get('format_version')} and this program "
            f"reads up to {FORMAT_VERSION}; upgrade mapsam-edge."
        )
    try:
        if content["format_version"] == 1:
            content |= {"features": (content["feature"],), "forms": []}
            content["config"]["thresholds"] = (content["config"].pop("threshold"),)
        # Every key is required, so that a missing one does not silently take its default.
        fields = {key: content[key] for key in Checkpoint.__struct_encode_fields__}
        fields["samples"] = None if content["samples"] is None else content["samples"].numpy()
        checkpoint = msgspec.convert(fields, Checkpoint)
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: the metadata is corrupt ({error}); train again.") from error
    config = checkpoint.config
    if input_size not in (None, config.input_size) or tile_size not in (None, config.tile_size):
        raise InputError(
            f"{path}: the checkpoint has tile size {config.tile_size} and input size "
            f"{config.input_size}; omit --tile-size and --input-size."
        )
    return checkpoint


def cache_calibration_tiles(checkpoint_path: Path, tiles: Pixels) -> None:
    """Stores INT8 calibration tiles in the local cache, so the checkpoint holds no map pixels."""
    buffer = io.BytesIO()
    np.save(buffer, tiles)
    write_cache(_get_calibration_path(checkpoint_path), buffer.getbuffer())


def read_calibration_tiles(checkpoint_path: Path) -> Pixels | None:
    content = read_cache(_get_calibration_path(checkpoint_path))
    return None if content is None else np.load(io.BytesIO(content))


def _get_calibration_path(checkpoint_path: Path) -> Path:
    return get_cache_directory("samples", hash_file(checkpoint_path)) / "samples.npy"


def build_network(config: NetworkConfig, base: SamBase) -> MapSam:
    """Validates `config` against `base`, and returns an untrained MapSAM."""
    patch_size, depth = base.config.patch_size, base.config.depth
    if config.input_size % patch_size or not 2 * patch_size <= config.input_size <= MAX_SIZE:
        raise InputError(
            f"--input-size must be a multiple of {patch_size} from {2 * patch_size} to {MAX_SIZE}; "
            f"got {config.input_size}."
        )
    if not 16 <= config.tile_size <= MAX_SIZE:
        raise InputError(f"--tile-size must be from 16 to {MAX_SIZE}; got {config.tile_size}.")
    block_indices = list(config.taps)
    if not block_indices or block_indices != sorted(set(block_indices) & set(range(depth))):
        raise InputError(
            f"{base.path}: --taps {[index + 1 for index in block_indices]} is invalid; "
            f"pass increasing layer numbers from 1 to {depth}, or another --base."
        )
    return MapSam(base.weights, base.config, config)


def restore_network(path: Path, checkpoint: Checkpoint, base: SamBase) -> MapSam:
    """Returns the fine-tuned network, with DoRA not merged. `path` is only for error messages."""
    if checkpoint.base_sha256 not in (None, base.sha256):
        raise InputError(
            f"{base.path}: this is not the base model that {path} was trained on; pass the "
            "original base model with --base, or omit --base for SAM ViT-B."
        )
    network = build_network(checkpoint.config, base)
    if mismatch := find_weight_mismatch(checkpoint.weights, network.get_trainable_weights()):
        raise InputError(
            f"{path}: this checkpoint cannot be used, as {mismatch}; use an intact checkpoint, "
            "with the --base that it was trained on."
        )
    network.load_state_dict(checkpoint.weights, strict=False)
    return network.eval()


def _convert_upstream_checkpoint(
    path: Path, content: dict[str, Any], input_size: int | None, tile_size: int | None
) -> Checkpoint:
    weights = dict(_convert_upstream_weight(key, value) for key, value in content.items())
    dora_factor = next((weights[key] for key in weights if key.endswith("query.a")), None)
    if not isinstance(dora_factor, Tensor) or dora_factor.ndim != 2:
        raise InputError(
            f"{path}: the file has no DoRA weights, so is not a MapSAM checkpoint; pass a file "
            "that `mapsam-edge train` or the MapSAM authors' trainer saved."
        )
    width, rank = dora_factor.shape
    config = NetworkConfig(
        tile_size=NetworkConfig().tile_size if tile_size is None else tile_size,
        input_size=_read_upstream_input_size(path) if input_size is None else input_size,
        rank=rank,
    )
    base_sha256 = SAM_VIT_B_HASH if width == SamConfig.width else None
    return Checkpoint(config, weights, (sanitise_feature_name(path.stem),), base_sha256)


def _convert_upstream_weight(key: str, value: Any) -> tuple[str, Any]:
    if match := _DORA_KEY.fullmatch(key):
        return f"encoder.blocks.{match[1]}.{_DORA_NAMES[match[3]]}.{_DORA_NAMES[match[2]]}", value
    if match := _HEAD_KEY.fullmatch(key):
        is_convolution = isinstance(value, Tensor) and value.ndim == 4
        new_key = f"prompts.heads.{int(match[1] or 4) - 1}.{match[2]}"
        return new_key, value.flatten(1) if is_convolution else value
    return f"decoder.{key}" if key.startswith(("prompt_encoder.", "mask_decoder.")) else key, value


def _read_upstream_input_size(checkpoint_path: Path) -> int:
    """Reads `img_size` from the config.txt that the authors' trainer writes with a checkpoint."""
    path = checkpoint_path.with_name("config.txt")
    if not path.is_file():
        return NetworkConfig().input_size
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    input_sizes = set(re.findall(r"(?im)^\s*img_size\s*:\s*(\d+)\s*$", text))
    if len(input_sizes) != 1:
        raise InputError(
            f"{path}: expected exactly one UTF-8 line such as 'img_size: 512'; correct the file "
            "or pass --input-size."
        )
    return int(input_sizes.pop())
