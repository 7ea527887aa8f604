"""The thin network: a small U-Net with no pretrained weights, designed for CPU inference."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from mapsam_edge.models.cell_network import CellNetwork, build_conv_block, upsample_features
from mapsam_edge.models.resize import build_extrapolation_matrix


class _ResidualBlock(nn.Module):
    """The names `first` and `second` are `state_dict` keys."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.first = build_conv_block(channel_count, channel_count, 3)
        self.second = build_conv_block(channel_count, channel_count, 3)[:2]  # ReLU follows the sum.

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.second(self.first(x)))


class ThinUNet(CellNetwork):
    """The child modules are named after their resolution; the names are `state_dict` keys."""

    def __init__(self, feature_count: int) -> None:
        super().__init__(32, feature_count)
        self.quarter = nn.Sequential(
            build_conv_block(3, 16, 3, stride=2),
            build_conv_block(16, 32, 3, stride=2),
            _ResidualBlock(32),
        )
        self.eighth = nn.Sequential(build_conv_block(32, 64, 3, stride=2), _ResidualBlock(64))
        self.sixteenth = nn.Sequential(
            build_conv_block(64, 96, 3, stride=2), _ResidualBlock(96), build_conv_block(96, 64, 1)
        )
        self.from_eighth = build_conv_block(64, 32, 3)
        self.from_quarter = build_conv_block(32, 32, 3)

    def extract_features(self, images: Tensor) -> Tensor:
        stride4_features = self.quarter(images)  # Its first batch norm standardises `images`.
        stride8_features = self.eighth(stride4_features)
        x = self.from_eighth(stride8_features + upsample_features(self.sixteenth(stride8_features)))
        features: Tensor = self.from_quarter(stride4_features + upsample_features(x))
        return features

    def fold_batch_norms(self) -> None:
        """Fold batch norms into the convolutions; tracing them would dominate export time."""
        for layers in list(self.eval().modules()):
            if isinstance(layers, nn.Sequential) and isinstance(layers[1], nn.BatchNorm2d):
                layers[0] = fuse_conv_bn_eval(cast(nn.Conv2d, layers[0]), layers[1])
                layers[1] = nn.Identity()

    @torch.no_grad()
    def copy_with_downsampling(self, factor: int) -> "ThinUNet":
        """Return a copy whose first layer downsamples by `factor`, and whose head upsamples."""
        network = copy.deepcopy(self)
        stem = cast(nn.Sequential, network.quarter[0])
        weight = cast(Tensor, stem[0].weight)
        stem[0] = conv = nn.Conv2d(3, len(weight), 3 * factor, 2 * factor, factor, bias=False)
        conv.weight.copy_(weight.repeat_interleave(factor, 2).repeat_interleave(factor, 3))
        conv.weight /= factor**2

        network.cell_size = cell_size = self.cell_size * factor
        network.head = head = nn.Conv2d(self.head.in_channels, self.feature_count * cell_size**2, 1)
        axis_matrix = build_extrapolation_matrix(self.cell_size, factor)
        cell_matrix = torch.kron(axis_matrix, axis_matrix)
        for parameter, old_weights in zip(head.parameters(), self.head.parameters(), strict=True):
            cell_weights = old_weights.reshape(self.feature_count, self.cell_size**2, -1)
            parameter.copy_((cell_matrix @ cell_weights).view_as(parameter))
        return network
