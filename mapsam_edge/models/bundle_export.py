"""`export`: converts a MapSAM checkpoint into a checked bundle."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from mapsam_edge.common.progress import MessageCallback, ignore_progress
from mapsam_edge.inputs.discovery import find_sheets
from mapsam_edge.inputs.patches import sample_tiles
from mapsam_edge.models.checkpoint import load_checkpoint, read_calibration_tiles, restore_network
from mapsam_edge.models.mapsam.network import STAGES, MapSam
from mapsam_edge.models.pretrained import load_base
from mapsam_export.bundle_writer import ExportableNetwork, validate_bundle_path, write_bundle
from mapsam_export.quantisation import SAMPLE_TILE_COUNT
from mapsam_export.stages import StageModules
from mapsam_runtime.backends.cuda import plugin
from mapsam_runtime.backends.cuda.targets import select_target
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath, hash_file
from mapsam_runtime.model import to_feature_names


def export(
    checkpoint: StrPath,
    output: StrPath | None = None,
    *,
    base: StrPath | None = None,
    samples: Sequence[StrPath] = (),
    feature: str | Sequence[str] | None = None,
    ppi: float | None = None,
    input_size: int | None = None,
    tile_size: int | None = None,
    target: str | None = None,
    arch: int | None = None,
    say: MessageCallback = ignore_progress,
) -> Bundle:
    """Converts a checkpoint into a checked bundle, which runs without PyTorch.

    Args:
        checkpoint: A file saved by `train`, or by the MapSAM authors' code.
        output: The bundle; by default `<checkpoint's name>.mapsam` in the current directory.
        base: A file of SAM's weights, instead of the download.
        samples: Real sheets or tiles, or directories of them, for INT8; none is stored.
        feature: The feature name, or one per feature; overrides the checkpoint's.
        ppi: The resolution of the training scans; overrides the checkpoint's.
        input_size: For the authors' checkpoints; by default config.txt's, or 512.
        tile_size: For the authors' checkpoints; by default 224.
        target: "tensorrt" or "tensorrt-rtx", to also build engines.
        arch: The compute capability of the engines' target GPU, such as 89.
        say: Called with a status message for each step.
    """
    checkpoint_path = Path(checkpoint)
    model_state = load_checkpoint(checkpoint_path, input_size=input_size, tile_size=tile_size)
    features = to_feature_names(feature) or model_state.features
    if len(features) != len(model_state.features):
        raise InputError(
            f"{checkpoint_path}: the checkpoint's features are {', '.join(model_state.features)}; "
            "pass one --feature per feature, in the same order, or omit --feature."
        )
    ppi = model_state.ppi if ppi is None else ppi
    model_state = msgspec.structs.replace(model_state, features=features, ppi=ppi)
    model, config = model_state.model, model_state.config
    output_path = Path(output or f"{checkpoint_path.stem}.mapsam").resolve()
    validate_bundle_path(output_path)
    engine_target = select_target(target, arch)
    if (tiles := model_state.samples) is None:
        tiles = read_calibration_tiles(checkpoint_path)
    if samples:
        sources = [sheet.source for sheet in find_sheets(samples)]
        tiles = sample_tiles(sources, model, config.scanned_tile_size, SAMPLE_TILE_COUNT)

    sam_base = load_base(None if base is None else Path(base))
    network = restore_network(checkpoint_path, model_state, sam_base)
    network.encoder.merge_dora()
    scale_text = f"{model.ppi:g} ppi" if model.ppi else "not recorded"
    say(
        f"{model.display_name}: tile size {model.tiles.default_size} px, input size "
        f"{config.input_size} px, rank {config.rank}, scale {scale_text}"
    )
    variants: dict[str, Callable[[], StageModules]] = {
        "fp32": lambda: dict(network.named_children()),
        "fp16": lambda: dict(network.to_half().named_children()),
    }
    if network.supports_kernel:
        variants[plugin.VARIANT] = lambda: _build_plugin_variant(network)
    source: dict[str, Any] = {
        "network": "MapSAM",
        "checkpoint": checkpoint_path.name,
        "checkpoint_sha256": hash_file(checkpoint_path),
        "base_sha256": sam_base.sha256,
        **msgspec.to_builtins(config),
    }
    if provenance := model_state.training.get("learned_from"):  # Stored key
        source["learned_from"] = list(provenance)
    if tiles is None:
        say(
            f"INT8: skipped, as the cache has no calibration tiles for {checkpoint_path.name} "
            "(trained on another computer, or cache deleted); pass sheets with --samples"
        )
    exportable = ExportableNetwork(model, STAGES, variants, source)
    return write_bundle(exportable, output_path, tiles, engine_target, say)


def _build_plugin_variant(network: MapSam) -> StageModules:
    """Replaces the decoder's masked attention with the TensorRT plugin's ONNX node, in place."""

    def emit_plugin_node(
        q: Tensor, k: Tensor, v: Tensor, mask_logits: Tensor, head_count: int, double_softmax: bool
    ) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{plugin.NAMESPACE}::{plugin.NAME}",
            (q, k, v, mask_logits),
            plugin.build_node_attributes(head_count, double_softmax),
            dtype=q.dtype,
            shape=q.shape,
            version=1,
        )

    network.decoder.masked_attention_function = emit_plugin_node
    return {"decoder": network.decoder}
