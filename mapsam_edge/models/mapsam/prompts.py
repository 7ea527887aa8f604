"""The prompt generator: a coarse mask from encoder block features, and point prompts from it."""

import torch
from torch import Tensor, nn

from mapsam_edge.models.resize import build_bilinear_matrix, resize_images


def _build_head(in_channels: int, feature_count: int) -> nn.Sequential:
    """1 x 1 convolutions, written as linear layers on tokens."""
    return nn.Sequential(
        nn.Linear(in_channels, in_channels // 4),
        nn.LayerNorm(in_channels // 4, eps=1e-6),
        nn.GELU(),
        nn.Linear(in_channels // 4, in_channels // 16),
        nn.LayerNorm(in_channels // 16, eps=1e-6),
        nn.GELU(),
        nn.Linear(in_channels // 16, feature_count),
    )


class PointSelector(nn.Module):
    """Coarse logits (N, H, W) -> (N, 4, 2): x and y of the two highest and two lowest pixels.

    The pixels are those of the logits upsampled bilinearly to the network's input. Between cell
    centres the interpolation is monotonic along each axis, so its two highest pixels lie within two
    pixels of a centre, and only these candidates are computed.
    """

    coordinates: Tensor
    upsample_matrix: Tensor
    candidate_indices: Tensor

    def __init__(self, grid_size: int, patch_size: int) -> None:
        super().__init__()
        centre_offsets = torch.arange(patch_size // 2 - 2, patch_size // 2 + 2)
        axis_indices = (torch.arange(grid_size)[:, None] * patch_size + centre_offsets).flatten()
        coordinates = torch.cartesian_prod(axis_indices, axis_indices).flip(1).float()
        upsample_matrix = build_bilinear_matrix(grid_size, grid_size * patch_size)[axis_indices]
        self.register_buffer("coordinates", coordinates, persistent=False)
        self.register_buffer("upsample_matrix", upsample_matrix, persistent=False)
        self.register_buffer("candidate_indices", torch.arange(len(coordinates)), persistent=False)

    def forward(self, coarse_logits: Tensor) -> Tensor:
        with torch.autocast(coarse_logits.device.type, enabled=False):
            scores = resize_images(coarse_logits.detach(), self.upsample_matrix).flatten(1)
        scores = torch.stack([scores, -scores], 1)
        # Unlike top-k, argmax breaks ties identically in every backend.
        top_index = scores.argmax(-1, keepdim=True)
        remaining_scores = scores.masked_fill(self.candidate_indices == top_index, -1e30)
        second_index = remaining_scores.argmax(-1, keepdim=True)
        return self.coordinates[torch.cat([top_index, second_index], -1).flatten(1)]


class PromptGenerator(nn.Module):
    """Block features -> FP32 coarse logits (N, features, H, W) and points (N, features, 4, 2)."""

    def __init__(
        self, head_count: int, in_channels: int, grid_size: int, patch_size: int, feature_count: int
    ) -> None:
        super().__init__()
        self.grid_size, self.feature_count = grid_size, feature_count
        self.heads = nn.ModuleList(
            _build_head(in_channels, feature_count) for _ in range(head_count)
        )
        self.selector = PointSelector(grid_size, patch_size)

    def forward(self, block_features: Tensor) -> tuple[Tensor, Tensor]:
        x = block_features.to(next(self.parameters()).dtype)
        logits = torch.stack([head(x[:, index]) for index, head in enumerate(self.heads)], -1)
        coarse_logits = logits.float().mean(-1).mT.unflatten(2, (self.grid_size, self.grid_size))
        points = self.selector(coarse_logits.flatten(0, 1))
        return coarse_logits, points.view(-1, self.feature_count, 4, 2)
