"""The public functions `train` and `distil`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from mapsam_edge.common.docstrings import document_keywords
from mapsam_edge.common.progress import MessageCallback, ProgressCallback, ignore_progress
from mapsam_edge.inference.segmenter import Engine, load_segmenter
from mapsam_edge.inputs.discovery import to_path_list
from mapsam_edge.labels.options import LabelKeywords, LabelOptions
from mapsam_edge.models.devices import select_device, translate_out_of_memory_error
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.presets import MapSamOptions
from mapsam_edge.training.result import TrainingResult
from mapsam_edge.training.run import run_training
from mapsam_runtime.backends.cuda.targets import select_target
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.model import to_feature_names

_DEFAULT_TRAINING_MINUTES, _DEFAULT_DISTILLATION_MINUTES = 3.0, 15.0
_DOWNSAMPLE_FACTORS = {None: None, 1.0: 1, 0.5: 2, 0.25: 4}  # By working scale


@document_keywords(LabelKeywords)
def train(
    data: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    sheets: StrPath | Sequence[StrPath] = (),
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    preset: str = "default",
    feature: str | Sequence[str] | None = None,
    working_scale: float | None = None,
    validation: StrPath | None = None,
    start_from: StrPath | None = None,
    backbone: StrPath | None = None,
    base: StrPath | None = None,
    keep_samples: bool = False,
    tile_size: int | None = None,
    input_size: int | None = None,
    rank: int | None = None,
    taps: Sequence[int] | None = None,
    target_embedding: bool | None = None,
    masked_attention: str | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    progress: ProgressCallback = ignore_progress,
    say: MessageCallback = ignore_progress,
    **label_keywords: Unpack[LabelKeywords],
) -> TrainingResult:
    """Train a model on labels. Repeating an interrupted call resumes it.

    Args:
        data: One or more directories of labelled images, or images whose labels are in `labels`.
        output: NAME.mapsam for a thin-network bundle, or NAME.pt for a MapSAM checkpoint.
            `<output>.png` shows the curves and sample predictions.
        sheets: For a bundle: unlabelled scans, or directories of them, to pseudo-label.
        minutes: The time limit of the whole call; for a bundle, 3 by default.
        steps: A step count instead of `minutes`. Reproducible on one CPU, but not on a GPU.
        seed: The random seed.
        device: "cuda", "cpu", or "auto" for an NVIDIA GPU if a usable one is present.
        preset: "default", or "paper" for the paper's hyperparameters.
        feature: The name of the feature, or a list of names. By default, the labels' class names
            or, if there is only one class, the name of the first directory.
        working_scale: 1, 0.5 or 0.25: the scale of the network's input, relative to the scans.
            The default is 0.5 for wide, well separated polygons, and otherwise 1.
        validation: The validation set, which selects the weights; by default the val split.
        start_from: The initial model, in the same format as `output`. For a bundle, it can also
            be a studio project's model-so-far.safetensors.
        backbone: With `sheets`: a file of ResNet-18's weights, instead of the download.
        base: A file of SAM's weights, instead of the download. With `sheets`, it enables MapSAM
            as a second teacher.
        keep_samples: Store up to 32 training tiles in the checkpoint, for `export` on another
            computer. This and the next eight parameters apply to MapSAM.
        tile_size: In pixels. This and the next seven parameters default to the preset's values.
        input_size: The size in pixels that the network upsamples a tile to.
        rank: DoRA's rank; 0 disables it.
        taps: The zero-based indices of the encoder blocks that feed the prompt generator.
        target_embedding: Whether the decoder receives the feature's mean embedding.
        masked_attention: "paper", "released" or "off".
        batch: The batch size.
        learning_rate: AdamW's peak learning rate.
        progress: Called with a status message and the completed fraction.
        say: Called with each log message.
    """
    path = Path(output)
    is_bundle = path.suffix.lower() == ".mapsam"
    if not is_bundle and (path.suffix.lower() not in (".pt", ".pth") or path.is_dir()):
        raise InputError(
            f"{path}: this is not a valid model path; set -o to a name ending in .mapsam for a "
            "bundle, or in .pt for a MapSAM checkpoint."
        )
    taps = None if taps is None else tuple(taps)
    architecture = tile_size, input_size, rank, taps, target_embedding, masked_attention
    mapsam_options = MapSamOptions(preset, *architecture, batch, learning_rate)
    if is_bundle:
        flags = {"base": base and not sheets, "samples": keep_samples}
        _raise_if_set(dict.fromkeys(mapsam_options.overrides, True) | flags, "MapSAM", ".pt")
    else:
        _raise_if_set({"sheets": sheets, "backbone": backbone}, "a bundle", ".mapsam")
    if backbone is not None and (not sheets or start_from is not None):
        raise InputError("--backbone applies only with --sheets and without --from; omit it.")
    if working_scale not in _DOWNSAMPLE_FACTORS:
        raise InputError(f"--working-scale is {working_scale}; use 1, 0.5 or 0.25.")
    if (tile_size or input_size or preset != "default") and start_from is None:
        working_scale = working_scale or 1
    if is_bundle and minutes is None and steps is None:
        minutes = _DEFAULT_TRAINING_MINUTES
    config = TrainingConfig(
        output_path=path,
        data_paths=to_path_list(data),
        sheet_paths=to_path_list(sheets),
        validation_path=validation,
        label_options=LabelOptions(**label_keywords),
        features=to_feature_names(feature),
        downsample_factor=_DOWNSAMPLE_FACTORS[working_scale],
        minutes=minutes,
        steps=steps,
        seed=seed,
        device=select_device(device, say),
        initial_model_path=None if start_from is None else Path(start_from),
        backbone_path=None if backbone is None else Path(backbone),
        base_path=None if base is None else Path(base),
        mapsam_options=mapsam_options,
        keep_samples=keep_samples,
        on_progress=lambda event: progress(event.status_message, event.fraction),
        log_message=say,
    )
    return run_training(config)


def _raise_if_set(options: Mapping[str, object], model_name: str, suffix: str) -> None:
    for option_name in filter(options.get, options):
        raise InputError(
            f"--{option_name.replace('_', '-')} applies only to {model_name}; omit it, or set -o "
            f"to a name that ends in {suffix}."
        )


def distil(
    engine: Engine,
    sheets: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    labelled: StrPath | None = None,
    white_level: float | None = None,
    target: str | None = None,
    arch: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Distil a model into the thin network. Repeating an interrupted call resumes it.

    Args:
        engine: The teacher: a bundle, or a loaded `Segmenter`.
        sheets: Unlabelled scans, or directories of them.
        output: The bundle to write. `<output>.png` shows where teacher and student differ.
        minutes: The time limit of the whole call; 15 by default.
        steps: A step count instead of `minutes`. Reproducible on one CPU, but not on a GPU.
        seed: The random seed.
        device: The student's device, as for `train`.
        labelled: Labels, as for `train`. The student also trains on their train split, and both
            networks are scored on their val split.
        white_level: The pixel value of white, for files in which it is ambiguous.
        target: "tensorrt" or "tensorrt-rtx", to build engines too.
        arch: The compute capability to build them for, such as 89.
        progress: Called with a status message and the completed fraction.

    Returns:
        The comparison of teacher and student, as `distil --json` prints it.
    """
    config = TrainingConfig(
        output_path=Path(output).resolve(),
        data_paths=() if labelled is None else [labelled],
        sheet_paths=to_path_list(sheets),
        label_options=LabelOptions(white_level=white_level),
        minutes=_DEFAULT_DISTILLATION_MINUTES if minutes is None and steps is None else minutes,
        steps=steps,
        seed=seed,
        device=select_device(device, lambda message: progress(message, 0)),
        engine_target=select_target(target, arch),
        on_progress=lambda event: progress(event.status_message, event.fraction),
    )
    with translate_out_of_memory_error():
        result = run_training(replace(config, teacher=load_segmenter(engine)))
    assert result.comparison
    paths = {"bundle": str(result.checkpoint), "picture": str(result.plot)}  # Public keys
    return {**paths, **result.comparison, "unusable_sheets": result.skipped_sheets}
