"""DoRA: a frozen linear layer with a trained low-rank direction and a trained magnitude."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class DoRA(nn.Module):
    """`m * (W + A @ B) / |W + A @ B|`, with one norm per input column as in the released code."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(base.out_features, rank) / rank**0.5)
        self.b = nn.Parameter(torch.zeros(rank, base.in_features))
        self.magnitude = nn.Parameter(base.weight.detach().norm(dim=0, keepdim=True))

    @property
    def bias(self) -> Tensor:
        return self.base.bias

    def _compute_column_scale(self) -> Tensor:
        with torch.autocast(self.a.device.type, enabled=False):
            # |W + AB|^2 expanded, so that no gradient of W's size is ever formed.
            weight = self.base.weight
            cross_terms = 2 * self.a.T @ weight + self.a.T @ self.a @ self.b
            squared_norms = weight.square().sum(0) + (cross_terms * self.b).sum(0)
            return self.magnitude * squared_norms.rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        scaled_input = x * self._compute_column_scale()
        if torch.is_autocast_enabled(x.device.type):  # Cast once for both products.
            scaled_input = scaled_input.to(torch.get_autocast_dtype(x.device.type))
        output: Tensor = self.base(scaled_input)
        return output + functional.linear(functional.linear(scaled_input, self.b), self.a)

    @torch.no_grad()
    def merge_weights(self) -> nn.Linear:
        """Write the adaptation into the base layer's weight in place, and return that layer."""
        direction = self.base.weight + self.a @ self.b
        weight = self.magnitude * direction / direction.norm(dim=0, keepdim=True)
        self.base.weight = nn.Parameter(weight, requires_grad=False)
        return self.base
