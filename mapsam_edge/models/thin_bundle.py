"""Exporting the thin network as a bundle, and loading its weights from a bundle."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from mapsam_edge.common.progress import MessageCallback
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.models.weights import find_weight_mismatch, read_tensor_file
from mapsam_export.bundle_writer import WEIGHTS_FILENAME, ExportableNetwork, write_bundle
from mapsam_export.stages import StageModules
from mapsam_runtime.arrays import Pixels
from mapsam_runtime.backends.cuda.targets import Target
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME, Model, Stage

NETWORK_NAME = "thin"
SAMPLE_TILE_COUNT = 64
_STAGES = (
    Stage("network", [INPUT_NAME], [OUTPUT_NAME], is_compute_heavy=True, has_uint8_output=True),
)


def write_thin_bundle(
    network: ThinUNet,
    model: Model,
    source: dict[str, Any],
    path: Path,
    sample_tiles: Pixels | None,
    target: Target | None,
    log_message: MessageCallback,
) -> Bundle:
    """INT8 is calibrated and validated on `sample_tiles`, which are at the scans' resolution."""
    weights = network.cpu().state_dict()
    network = network.copy_with_downsampling(model.downsample_factor)
    network.fold_batch_norms()
    variants: dict[str, Callable[[], StageModules]] = {
        "fp32": lambda: {"network": network},
        "fp16": lambda: {"network": copy.deepcopy(network).half()},
    }
    model = msgspec.structs.replace(model, tiles=TILE_SIZES.scale_by(model.downsample_factor))
    source = {"network": NETWORK_NAME, **source}
    exportable = ExportableNetwork(model, _STAGES, variants, source, weights)
    return write_bundle(exportable, path, sample_tiles, target, log_message)


def load_thin_network(bundle: Bundle) -> ThinUNet:
    if bundle.source.get("network") != NETWORK_NAME or WEIGHTS_FILENAME not in bundle.files:
        raise InputError(
            f"{bundle.path}: this bundle has no weights to fine-tune; set --from to a bundle from "
            "`train` or `distil` 0.2.0 or later, or use it as the teacher of `distil --labelled`."
        )
    network = ThinUNet(len(bundle.model.features))
    weights = read_tensor_file(bundle.path / WEIGHTS_FILENAME, "network")
    if mismatch := find_weight_mismatch(weights, network.state_dict()):
        raise InputError(f"{bundle.path}: {mismatch}; upgrade mapsam-edge.")
    network.load_state_dict(weights)
    return network
