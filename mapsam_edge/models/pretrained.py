"""Loading the pretrained SAM base model: download, key renaming, validation and hashing."""

import hashlib
import logging
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mapsam_edge.models.mapsam.config import SamConfig
from mapsam_edge.models.mapsam.sam import build_mask_decoder, build_prompt_encoder, build_vit
from mapsam_edge.models.weights import find_weight_mismatch, read_tensor_file
from mapsam_runtime.errors import InputError

SAM_REPOSITORY = "facebook/sam-vit-base"
SAM_VIT_B_HASH = "f9e3807c07e7f3140622b5f1b93187383215889c1375d659264ebbe2a0bb52f3"

# Hugging Face's keys -> segment-anything's, applied in order.
_KEY_RENAMES = (
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv(\d)", lambda match: f"neck.{2 * int(match[1]) - 2}"),
    (r"neck\.layer_norm(\d)", lambda match: f"neck.{2 * int(match[1]) - 1}"),
    (r"mask_embed\.conv(\d)", lambda match: f"mask_downscaling.{3 * int(match[1]) - 3}"),
    (r"mask_embed\.layer_norm(\d)", lambda match: f"mask_downscaling.{3 * int(match[1]) - 2}"),
    (r"upscale_conv(\d)", lambda match: f"output_upscaling.{3 * int(match[1]) - 3}"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"\.layer_norm", ".norm"),
    (r"prompt_encoder\.point_embed\.", "prompt_encoder.point_embeddings."),
    (
        r".*shared_(image_)?embedding\.positional_embedding",
        "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix",
    ),
)
_REL_POS_KEY = "image_encoder.blocks.{}.attn.rel_pos_h"
# MapSAM trains these from scratch, with one mask token instead of four.
_UNUSED_KEY = re.compile(
    r"mask_decoder\.(mask_tokens|output_hypernetworks_mlps|iou_prediction_head)"
)


@dataclass(frozen=True)
class SamBase:
    path: Path
    weights: dict[str, Tensor]
    config: SamConfig
    sha256: str  # Hash of the encoder's values, so it is independent of the file format.


def load_base(path: Path | None = None) -> SamBase:
    """Loads SAM with Meta's or Hugging Face's keys. If `path` is None, downloads ViT-B."""
    path = path or download_weights(SAM_REPOSITORY, "--base")
    weights = {
        _rename_key(key): tensor.float()
        for key, tensor in read_tensor_file(path, "SAM model").items()
        if isinstance(tensor, Tensor) and not _UNUSED_KEY.match(key)
    }
    hint = "set --base to SAM's sam_vit_b_01ec64.pth or model.safetensors"
    try:
        config = _infer_config(weights)
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(f"{path}: this is not a SAM model; {hint}.") from error
    with torch.device("meta"):
        expected = initialise_sam_weights(config)
    if mismatch := find_weight_mismatch(weights, expected):
        raise InputError(f"{path}: the SAM model is incomplete, as {mismatch}; {hint}.")
    digest = hashlib.sha256()
    for key in sorted(key for key in weights if key.startswith("image_encoder.")):
        digest.update(weights[key].half().contiguous().numpy().data)
    return SamBase(path, weights, config, digest.hexdigest())


def initialise_sam_weights(config: SamConfig) -> dict[str, Tensor]:
    """Returns randomly initialised weights for the SAM modules that MapSAM uses."""
    sam = torch.nn.ModuleDict(
        {
            "image_encoder": build_vit(config),
            "prompt_encoder": build_prompt_encoder(config, config.grid_size * config.patch_size),
            "mask_decoder": build_mask_decoder(config),
        }
    )
    return {key: weight for key, weight in sam.state_dict().items() if not _UNUSED_KEY.match(key)}


def download_weights(repository_id: str, option_name: str) -> Path:
    """Returns the cached or downloaded weights. `option_name` is the option for a local file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    cached_path = try_to_load_from_cache(repository_id, "model.safetensors")
    if isinstance(cached_path, str):
        return Path(cached_path)
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(hf_hub_download(repository_id, "model.safetensors"))
    except Exception as error:  # huggingface_hub also propagates its HTTP client's exceptions.
        raise InputError(
            f"Cannot download {repository_id} from huggingface.co; connect to the internet, or "
            f"fetch its model.safetensors on another computer and pass it with {option_name}."
        ) from error


def _rename_key(key: str) -> str:
    for pattern, replacement in _KEY_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _infer_config(weights: dict[str, Tensor]) -> SamConfig:
    width, _, patch_size, _ = weights["image_encoder.patch_embed.proj.weight"].shape
    grid_size = weights["image_encoder.pos_embed"].shape[1]
    depth = sum(key.endswith("attn.rel_pos_h") for key in weights)
    rel_pos_shapes = [weights[_REL_POS_KEY.format(index)].shape for index in range(depth)]
    window_sizes = [(row_count + 1) // 2 for row_count, _ in rel_pos_shapes]
    return SamConfig(
        width=width,
        depth=depth,
        head_count=width // rel_pos_shapes[0][1],
        patch_size=patch_size,
        window_size=min(window_sizes),
        global_blocks=tuple(index for index, size in enumerate(window_sizes) if size == grid_size),
        grid_size=grid_size,
        embedding_dim=weights["image_encoder.neck.0.weight"].shape[0],
        decoder_mlp_dim=weights["mask_decoder.transformer.layers.0.mlp.lin1.weight"].shape[0],
    )
