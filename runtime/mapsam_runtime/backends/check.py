"""The check that a backend reproduces PyTorch's FP32 outputs for the check tiles."""

from collections.abc import Mapping

import numpy as np

from mapsam_runtime.arrays import Array, Mask, compute_iou_from_counts, to_probabilities
from mapsam_runtime.backends.interface import Backend
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME

# The limit for each output of a single stage, by precision.
MAX_RELATIVE_ERROR = {"fp32": 0.001, "fp16": 0.03, "bf16": 0.08, "int8": 0.2}
# The minimum IoU between a backend's masks and FP32 PyTorch's, pooled over real tiles.
MIN_MASK_IOU = {"fp32": 0.999, "fp16": 0.99, "bf16": 0.99, "int8": 0.98}

# Prompt points with tied scores may be selected differently end to end, at any precision.
_END_TO_END_TOLERANCE = 0.08
# INT8 arithmetic differs between CPUs, and four check tiles detect only a large drop in IoU.
_MIN_CHECK_TILE_IOU, _MIN_FOREGROUND_PIXELS = 0.95, 2000
_MIN_MAGNITUDE = 0.05  # Probabilities on blank tiles are too close to 0 to divide by.
_UINT8_ROUNDING_ERROR = 0.5 / 255


def compute_relative_error(actual: Array, expected: Array) -> float:
    """Returns RMS(actual - expected) / RMS(expected); infinity for NaN or a shape mismatch."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    if actual.dtype == np.uint8:  # Rounding to uint8 does not count as error.
        error = actual / np.float32(255) - expected
        actual = expected + error - error.clip(-_UINT8_ROUNDING_ERROR, _UINT8_ROUNDING_ERROR)
    difference = actual.astype(np.float32) - expected
    magnitude = max(float(np.sqrt(np.mean(np.square(expected)))), _MIN_MAGNITUDE)
    return float(np.sqrt(np.mean(np.square(difference)))) / magnitude


def compute_mask_iou(actual: Mask, expected: Mask) -> float:
    pixel_counts = [int(np.count_nonzero(mask)) for mask in (actual & expected, actual, expected)]
    iou = compute_iou_from_counts(*pixel_counts)
    return 1.0 if iou is None else iou


def find_check_failure(backend: Backend, expected: Mapping[str, Array]) -> str | None:
    """Runs all stages, then each downstream stage in isolation. Describes the first mismatch."""
    first_stage, *downstream_stages = backend.stages
    output_names = list(dict.fromkeys([*first_stage.outputs, OUTPUT_NAME]))
    pipeline_outputs = backend.run({INPUT_NAME: expected[INPUT_NAME]}, output_names)
    outputs = {first_stage.name: {key: pipeline_outputs[key] for key in first_stage.outputs}}
    for stage in downstream_stages:
        inputs = {name: expected[name] for name in stage.inputs}
        outputs[stage.name] = backend.run(inputs, stage.outputs)

    tolerance = MAX_RELATIVE_ERROR[backend.precision]
    for stage in backend.stages:
        for name, actual in outputs[stage.name].items():
            error = compute_relative_error(actual, expected[name])
            if error > tolerance and name not in stage.unchecked_outputs:
                return (
                    f"the {stage.name} stage's output {name!r} has relative error {error:.2g} on "
                    f"the check tiles, above the tolerance {tolerance}"
                )
    if excess := _describe_excess(pipeline_outputs[OUTPUT_NAME], expected[OUTPUT_NAME], backend):
        return f"the end-to-end output for the check tiles has {excess}"
    if failure := find_batch_failure(backend, expected[INPUT_NAME], expected[OUTPUT_NAME]):
        return failure
    expected_mask = expected[OUTPUT_NAME] > 0.5
    if backend.precision == "int8" and expected_mask.sum() >= _MIN_FOREGROUND_PIXELS:
        iou = compute_mask_iou(to_probabilities(pipeline_outputs[OUTPUT_NAME]) > 0.5, expected_mask)
        if iou < _MIN_CHECK_TILE_IOU:
            return f"the mask IoU on the check tiles is {iou:.3f}, below {_MIN_CHECK_TILE_IOU}"
    return None


def find_batch_failure(backend: Backend, tiles: Array, expected: Array) -> str | None:
    for run_index, batch_size in enumerate(backend.list_check_batch_sizes()):
        # Each run starts at a different tile, so that a stale output buffer is detected.
        indices = (run_index + np.arange(batch_size)) % len(tiles)
        predictions = backend.run({INPUT_NAME: tiles[indices]}, [OUTPUT_NAME])[OUTPUT_NAME]
        for start_index in range(0, batch_size, len(tiles)):
            rows = slice(start_index, start_index + len(tiles))
            actual = expected.copy()  # The tolerance applies to all check tiles pooled.
            actual[indices[rows]] = to_probabilities(predictions[rows])
            if excess := _describe_excess(actual, expected, backend):
                return f"the output for {batch_size} tiles of {tiles.shape[1]} px has {excess}"
    return None


def _describe_excess(actual: Array, expected: Array, backend: Backend) -> str | None:
    tolerance = max(MAX_RELATIVE_ERROR[backend.precision], _END_TO_END_TOLERANCE)
    error = compute_relative_error(actual, expected)
    return f"relative error {error:.2g}, above {tolerance}" if error > tolerance else None
