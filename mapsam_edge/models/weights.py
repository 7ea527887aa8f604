"""Reading tensor files without executing pickled code, and validating their weights."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from mapsam_runtime.errors import InputError, describe_cause


def read_tensor_file(path: Path, description: str) -> dict[str, Any]:
    """Returns the dictionary in a `.safetensors` or PyTorch file. `description` is for errors."""
    try:
        path.open("rb").close()
    except OSError as error:
        message = f"cannot open the {description} ({describe_cause(error)}); check the path."
        raise InputError(message, path=path) from error
    try:
        with warnings.catch_warnings(action="ignore"):
            if path.suffix.lower() == ".safetensors":
                content = load_file(path)
            else:
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise InputError(
            f"{path}: this is not a readable {description}: it is truncated, contains executable "
            "code or has another file format; copy or download the file again."
        ) from error
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise InputError(f"{path}: the file contains no named weights; pass a {description}.")
    return content


def find_weight_mismatch(actual: Mapping[str, Any], expected: Mapping[str, Tensor]) -> str | None:
    """Describes the first difference in keys or shapes, or the first non-finite tensor."""
    if missing_keys := expected.keys() - actual.keys():
        return f"weights are missing ({len(missing_keys)}, such as {min(missing_keys)})"
    if unknown_keys := actual.keys() - expected.keys():
        return f"there are unknown weights ({len(unknown_keys)}, such as {min(unknown_keys)})"
    for key, tensor in actual.items():
        if not isinstance(tensor, Tensor) or tensor.shape != expected[key].shape:
            return f"{key} should have shape {tuple(expected[key].shape)}"
        if not tensor.sum(dtype=torch.float32).isfinite():
            return f"{key} contains NaN or infinite values"
    return None
