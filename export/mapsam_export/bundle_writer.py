"""Writing a bundle atomically: graphs, check tensors, INT8 and engines, each verified in turn."""

import gc
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors.torch import save_file

from mapsam_export.check_tiles import synthesise_check_tiles
from mapsam_export.onnx_export import export_stage
from mapsam_export.quantisation import add_int8_graph, predict_masks
from mapsam_export.stages import StageModules, run_stages
from mapsam_export.synthetic_map import draw_check_tiles
from mapsam_runtime import files
from mapsam_runtime.arrays import Pixels
from mapsam_runtime.backends.check import find_check_failure
from mapsam_runtime.backends.cuda.prebuild import prebuild_engines
from mapsam_runtime.backends.cuda.targets import Target
from mapsam_runtime.backends.openvino import OpenVinoBackend
from mapsam_runtime.bundle import CHECK_TENSORS_FILENAME, MANIFEST_FILENAME, Bundle, is_bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason, InputError
from mapsam_runtime.locks import acquire_lock
from mapsam_runtime.model import INPUT_NAME, Model, Stage
from mapsam_runtime.win32 import retry_on_permission_error

WEIGHTS_FILENAME = "weights.safetensors"
_SYSTEM_FILENAMES = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class ExportableNetwork:
    """`variants` starts with "fp32", whose modules the subsequent factories may mutate."""

    model: Model
    stages: Sequence[Stage]
    variants: dict[str, Callable[[], StageModules]]
    source: dict[str, Any]
    weights: dict[str, torch.Tensor] | None = None  # Stored for `train --from`


def write_bundle(
    network: ExportableNetwork,
    path: Path,
    sample_tiles: Pixels | None,
    target: Target | None,
    log_message: Callable[[str], None],
) -> Bundle:
    """`sample_tiles` are real tiles for INT8 calibration and validation, and are not stored."""
    model, source = network.model, dict(network.source)
    stages = [msgspec.structs.replace(stage, graphs={}) for stage in network.stages]
    fp32_modules, tile_size = network.variants["fp32"](), model.tiles.default_size
    if sample_tiles is None:
        tiles = draw_check_tiles(tile_size)
    else:  # The INT8 check also compares masks, so the check tiles must contain the features.
        log_message("Generating the check tiles")
        tiles = synthesise_check_tiles(stages, fp32_modules, tile_size, len(model.features))
    tensors = run_stages(stages, fp32_modules, {INPUT_NAME: torch.from_numpy(tiles)})
    expected: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}

    with stage_bundle_directory(path) as directory:
        bundle = Bundle(directory, model, stages, {}, source)
        np.savez(directory / CHECK_TENSORS_FILENAME, **expected)
        if network.weights:
            weights = {name: weight.contiguous() for name, weight in network.weights.items()}
            save_file(weights, directory / WEIGHTS_FILENAME)
        for variant, build_modules in network.variants.items():
            modules = fp32_modules if variant == "fp32" else build_modules()
            for stage in (stage for stage in stages if stage.name in modules):
                log_message(f"Exporting the {stage.name} ({variant})")
                export_stage(bundle, stage, variant, modules[stage.name], tensors)
        log_message("Comparing the graphs with PyTorch")
        for precision in ("fp32", "fp16"):
            if failure := find_check_failure(_load_backend(bundle, precision), expected):
                raise BackendError(
                    f"{path}: the {precision} check failed, as {failure}; reinstall "
                    "mapsam-edge[export], and report a bug if the error persists.",
                    BackendErrorReason.CHECK_FAILED,
                )
        if sample_tiles is not None:
            log_message("Quantising the graph to INT8")
            fp32_masks = predict_masks(_load_backend(bundle, "fp32"), sample_tiles)
            source["int8"] = add_int8_graph(bundle, sample_tiles, fp32_masks)
            log_message(f"INT8: {source['int8']}")
        if target is not None:
            log_message(f"Building {target.directory_name} engines")
            try:
                prebuild_engines(Bundle.write_manifest(directory, model, stages, source), target)
            except BackendError as error:
                if not target.is_optional:
                    message = f"{path}: not written, as {error}; omit --target."
                    raise BackendError(message, error.reason) from error
                log_message(f"Skipped the engines, as {error}")
        bundle = Bundle.write_manifest(directory, model, stages, source)
    return replace(bundle, path=path)


def validate_bundle_path(path: Path) -> None:
    """`path` must be writable, and be missing, an empty directory or an existing bundle."""
    files.ensure_writable_directory(path.parent)
    if path.exists() and (not path.is_dir() or _find_unlisted_files(path)):
        raise InputError(f"{path}: the output path exists and has non-bundle content; change -o.")


@contextmanager
def stage_bundle_directory(path: Path) -> Iterator[Path]:
    """Yields a staging directory, which replaces `path` if the block succeeds."""
    validate_bundle_path(path)
    staging_path, backup_path, lock_path = (
        files.get_hidden_sibling_path(path, purpose) for purpose in ("partial", "previous", "lock")
    )

    def clean_up_staging() -> None:
        if backup_path.exists() and not path.exists():
            backup_path.rename(path)
        for directory in (staging_path, backup_path):
            shutil.rmtree(directory, ignore_errors=True)

    with files.translate_write_errors(path), acquire_lock(lock_path):
        clean_up_staging()  # Recovers from an export that was killed.
        staging_path.mkdir()
        try:
            yield staging_path
            gc.collect()  # Windows cannot rename a directory while its files are memory-mapped.
            for staged_path in [*staging_path.rglob("*"), staging_path]:
                files.sync_to_disk(staged_path)
            if path.exists():
                retry_on_permission_error(lambda: path.rename(backup_path))
            retry_on_permission_error(lambda: staging_path.rename(path))
            files.sync_to_disk(path.parent)
        finally:
            clean_up_staging()


def _find_unlisted_files(directory: Path) -> set[str]:
    """Returns the relative paths in `directory` that no bundle manifest lists."""
    paths = (path for path in directory.rglob("*") if path.name not in _SYSTEM_FILENAMES)
    unlisted_paths = {path.relative_to(directory).as_posix() for path in paths if path.is_file()}
    if is_bundle(directory):
        unlisted_paths.discard(MANIFEST_FILENAME)
        with suppress(ValueError, KeyError):
            unlisted_paths -= set(json.loads((directory / MANIFEST_FILENAME).read_bytes())["files"])
    return unlisted_paths


def _load_backend(bundle: Bundle, precision: str) -> OpenVinoBackend:
    backend = OpenVinoBackend(bundle, "openvino", precision, None)
    backend.load()
    return backend
