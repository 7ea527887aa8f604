"""Layer norms whose statistics stay in FP32: in FP16 the squares of SAM's activations overflow."""

from segment_anything.modeling.common import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional


class StableNorm(nn.Module):
    """Normalises the last axis, with the parameters of one of SAM's norms."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.float(), self.bias.float()
        return functional.layer_norm(x.float(), weight.shape, weight, bias, self.eps).to(x.dtype)


def stabilise_norms(module: nn.Module) -> None:
    """Replace every norm in `module`. Former `LayerNorm2d` layers then take channels last."""
    for name, child in module.named_children():
        if isinstance(child, nn.LayerNorm | LayerNorm2d):
            setattr(module, name, StableNorm(child))
        else:
            stabilise_norms(child)
