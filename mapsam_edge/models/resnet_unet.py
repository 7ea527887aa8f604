"""A small U-Net on the first three stages of ResNet-18, which converges quickly on few labels."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from mapsam_edge.models.cell_network import CellNetwork, build_conv_block, upsample_features
from mapsam_edge.models.mapsam.encoder import SAM_MEAN, SAM_STD


def build_backbone_template() -> dict[str, Tensor]:
    with torch.device("meta"):
        return dict(resnet18().state_dict())


class ResNetUNet(CellNetwork):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone_weights: Mapping[str, Tensor], feature_count: int) -> None:
        super().__init__(48, feature_count)
        resnet = resnet18()
        resnet.load_state_dict(backbone_weights)
        stem = (resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool)
        # These attribute names, which state each stage's resolution, are `state_dict` keys.
        self.quarter = nn.Sequential(*stem, resnet.layer1)
        self.eighth, self.sixteenth = resnet.layer2, resnet.layer3
        self.from_sixteenth = build_conv_block(256, 128, 1)
        self.from_eighth = build_conv_block(128, 64, 3)
        self.from_quarter = build_conv_block(64, 48, 3)
        # SAM standardises pixels with the same ImageNet statistics as ResNet.
        self.register_buffer("mean", torch.tensor(SAM_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(SAM_STD)[:, None, None], False)

    def extract_features(self, images: Tensor) -> Tensor:
        stride4_features = self.quarter((images - self.mean) / self.std)
        stride8_features = self.eighth(stride4_features)
        x = self.from_sixteenth(self.sixteenth(stride8_features))
        x = self.from_eighth(stride8_features + upsample_features(x))
        features: Tensor = self.from_quarter(stride4_features + upsample_features(x))
        return features
