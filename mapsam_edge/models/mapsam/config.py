"""The hyperparameters of SAM and MapSAM."""

from dataclasses import dataclass
from typing import Literal

import msgspec

MaskedAttention = Literal["released", "paper", "off"]
# "released": BGR / 255. "sam": RGB, standardised with SAM's mean and standard deviation.
PixelNormalisation = Literal["released", "sam"]


@dataclass(frozen=True)
class SamConfig:
    """The dimensions of the base SAM. The defaults are ViT-B's."""

    width: int = 768
    depth: int = 12
    head_count: int = 12
    patch_size: int = 16
    window_size: int = 14
    global_blocks: tuple[int, ...] = (2, 5, 8, 11)
    grid_size: int = 64
    embedding_dim: int = 256
    decoder_mlp_dim: int = 2048


class NetworkConfig(msgspec.Struct, frozen=True):
    """Stored in checkpoints. The defaults match the authors' released code."""

    tile_size: int = 224
    input_size: int = 512
    rank: int = 4  # 0 disables DoRA.
    # Indices of the encoder blocks that feed the prompt generator. `taps` is a public option.
    taps: tuple[int, ...] = (0, 4, 8, 11)
    target_embedding: bool = True
    masked_attention: MaskedAttention = "released"
    pixels: PixelNormalisation = "released"  # Stored key
    thresholds: tuple[float, ...] = (0.0,)  # Per feature, the logit that maps to probability 0.5
    # Input tiles of `scanned_tile_size` are downsampled to `tile_size`.
    downsample_factor: int = msgspec.field(name="reduction", default=1)

    @property
    def scanned_tile_size(self) -> int:
        return self.tile_size * self.downsample_factor

    @property
    def feature_count(self) -> int:
        return len(self.thresholds)
