"""The decoder's attention, unmasked and masked, in PyTorch operators."""

import math

import torch
from torch import Tensor


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    return torch.unflatten(x, -1, (head_count, -1)).transpose(1, 2)


def _compute_scores(queries: Tensor, keys: Tensor, head_count: int) -> Tensor:
    """Return FP32 scores of shape (N, H, Q, K)."""
    queries, keys = _split_heads(queries, head_count), _split_heads(keys, head_count)
    return ((queries * (1 / math.sqrt(queries.shape[-1]))) @ keys.transpose(-1, -2)).float()


def _aggregate_values(scores: Tensor, values: Tensor) -> Tensor:
    weights = scores.softmax(-1).to(values.dtype)
    return (weights @ _split_heads(values, scores.shape[1])).transpose(1, 2).flatten(2)


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, head_count: int) -> Tensor:
    """Queries (N, Q, C) over keys and values (N, K, C) -> (N, Q, C)."""
    return _aggregate_values(_compute_scores(queries, keys, head_count), values)


def compute_masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask_logits: Tensor, head_count: int, double_softmax: bool
) -> Tensor:
    """Attend to the keys where `mask_logits` (N, K) > 0; if there are none, average `v`.

    `double_softmax` selects the released code's formula: the scores pass through a softmax over
    all keys before they are masked. Otherwise the paper's formula applies.
    """
    scores = _compute_scores(q, k, head_count)
    if double_softmax:
        scores = scores.softmax(-1)
    # Finite, so that an empty mask gives uniform weights rather than NaN.
    return _aggregate_values(torch.where(mask_logits[:, None, None] > 0, scores, -1e30), v)
