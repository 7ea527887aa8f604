"""Segmentation losses and their pixel weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mapsam_runtime.model import GeometryType, Model

_GAP_WEIGHT = 10.0
_GAP_RADIUS, _WIDE_POLYGON_WIDTH = 3, 64  # Pixels at the working scale
_CONSISTENCY_MARGIN, _CONSISTENCY_SMOOTHING = 16, 200  # Pixels
MAX_CONSISTENCY_SHIFT = _CONSISTENCY_MARGIN // 2  # Exclusive


@dataclass(frozen=True)
class MaskLoss:
    """`focal_weight * focal + dice_weight * dice`. The defaults are the paper's."""

    focal_weight: float = 0.2
    dice_weight: float = 0.8
    alpha: float = 0.25
    gamma: float = 2.0
    # Per-tile dice has no gradient on an empty tile; batch dice penalises false positives there.
    dice_per_tile: bool = True

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """All are (N, features, H, W). `labels` are from 0 to 1; `weights` are 0 if unlabelled."""
        logits = logits.float()
        probabilities = logits.sigmoid()
        focal_weights = weights / 2
        if self.alpha != 0.5:
            focal_weights = weights * (self.alpha * labels + (1 - self.alpha) * (1 - labels))
        focal_loss = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        if self.gamma:
            focal_loss = focal_loss * (probabilities - labels).abs() ** self.gamma
        focal_loss = (focal_loss * focal_weights).sum() / weights.sum().clamp(min=1)

        axes = (2, 3) if self.dice_per_tile else (0, 2, 3)
        weighted_labels = labels * weights
        intersection = (probabilities * weighted_labels).sum(axes)
        total_area = (probabilities * weights).sum(axes) + weighted_labels.sum(axes)
        dice_loss = torch.mean(1 - (2 * intersection + 1) / (total_area + 1))
        return self.focal_weight * focal_loss + self.dice_weight * dice_loss


# Twice the cross-entropy, plus dice over the batch.
CROSS_ENTROPY_DICE_LOSS = MaskLoss(4.0, 1.0, alpha=0.5, gamma=0.0, dice_per_tile=False)


def compute_gap_weights(labels: Tensor, model: Model) -> Tensor:
    """Upweight the background between adjacent polygons. `labels` is (N, features, H, W)."""
    weights = torch.ones_like(labels)
    for index, stats in enumerate(model.geometry_stats):
        if stats.geometry_type is GeometryType.POLYGONS:
            dilation = _dilate_mask(labels[:, index])
            # Weighting the whole border would shrink small polygons: for those, use only the gaps.
            blend = min(1.0, stats.width / model.downsample_factor / _WIDE_POLYGON_WIDTH) ** 2
            closing = dilation if blend == 1 else -_dilate_mask(-dilation)
            weights[:, index] += _GAP_WEIGHT * (closing.lerp(dilation, blend) - labels[:, index])
    return weights


def compute_consistency_loss(logits: Tensor, aligned_logits: Tensor) -> Tensor:
    """Penalise the difference between the (features, H, W) logits of two views of one crop."""
    interior = slice(_CONSISTENCY_MARGIN, -_CONSISTENCY_MARGIN)
    view_a, view_b = torch.stack([logits, aligned_logits])[..., interior, interior].sigmoid()
    foreground_area = (view_a + view_b).sum().detach() + _CONSISTENCY_SMOOTHING
    loss: Tensor = (view_a - view_b).square().sum() / foreground_area
    return loss


def _dilate_mask(mask: Tensor) -> Tensor:
    kernel_size = 2 * _GAP_RADIUS + 1
    row_maxima = functional.max_pool2d(mask, (1, kernel_size), 1, (0, _GAP_RADIUS))
    return functional.max_pool2d(row_maxima, (kernel_size, 1), 1, (_GAP_RADIUS, 0))
