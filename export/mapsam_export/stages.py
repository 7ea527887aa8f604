"""Running a PyTorch network stage by stage, as a backend runs a bundle."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mapsam_runtime.model import Stage

type StageModules = Mapping[str, nn.Module]  # The network at one precision, by stage name


def forward_stages(
    stages: Sequence[Stage], modules: StageModules, inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Returns `inputs` and every tensor that the stages compute from them."""
    tensors = dict(inputs)
    for stage in stages:
        outputs = modules[stage.name](*(tensors[name] for name in stage.inputs))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        tensors.update(zip(stage.outputs, outputs, strict=True))
    return tensors


run_stages = torch.no_grad()(forward_stages)
