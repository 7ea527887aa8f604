"""The base class of the U-Nets: each cell of the last feature map predicts 4 x 4 pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from mapsam_runtime.model import TileSizes

CELL_SIZE = 4  # The output stride: wide layers run at no more than 1/4 resolution.
TILE_SIZES = TileSizes(32, 768, step=16, overlap=48)


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def upsample_features(x: Tensor) -> Tensor:
    output: Tensor = functional.interpolate(x, scale_factor=2.0)
    return output


class CellNetwork(nn.Module, ABC):
    """uint8 RGB (N, H, W, 3) -> FP32 probabilities (N, features, H, W)."""

    def __init__(self, last_channels: int, feature_count: int) -> None:
        super().__init__()
        self.feature_count, self.cell_size = feature_count, CELL_SIZE
        self.head = nn.Conv2d(last_channels, feature_count * CELL_SIZE**2, 1)
        self.shift_thresholds([2.0] * feature_count)  # Prior: most pixels are background.

    @abstractmethod
    def extract_features(self, images: Tensor) -> Tensor:
        """Pixel values 0 to 255 (N, 3, H, W) -> (N, `last_channels`, H / 4, W / 4)."""

    def compute_logits(self, tiles: Tensor) -> Tensor:
        return self._shuffle_pixels(self._compute_cell_logits(tiles))

    def forward(self, tiles: Tensor) -> Tensor:
        return self._shuffle_pixels(self._compute_cell_logits(tiles).sigmoid())

    def _compute_cell_logits(self, tiles: Tensor) -> Tensor:
        images = tiles.to(self.head.weight.dtype).permute(0, 3, 1, 2)
        logits: Tensor = self.head(self.extract_features(images)).float()
        return logits

    def _shuffle_pixels(self, cell_outputs: Tensor) -> Tensor:
        """`pixel_shuffle`, in steps that preserve the channels-last layout of CPU backends."""
        batch_size, _, height, width = cell_outputs.shape
        stride, feature_count = self.cell_size, self.feature_count
        shape = batch_size, height, width, feature_count, stride, stride
        x = cell_outputs.permute(0, 2, 3, 1).reshape(shape).permute(0, 3, 1, 4, 2, 5)
        return x.reshape(batch_size, feature_count, height * stride, width * stride)

    def shift_thresholds(self, logits: Sequence[float]) -> None:
        """Subtract `logits`, one per feature, from the output bias."""
        bias = self.head.bias
        assert bias is not None
        bias.data -= bias.new_tensor(logits).repeat_interleave(CELL_SIZE**2)
