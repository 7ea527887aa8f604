"""Masked attention in FP64, one query at a time, directly from its definition."""

import numpy as np


def compute_softmax(scores):
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def compute_reference_attention(queries, keys, values, mask, head_count, double_softmax):
    q, k, v = (
        np.asarray(x, np.float64).reshape(*x.shape[:2], head_count, -1)
        for x in (queries, keys, values)
    )
    output = np.empty_like(q)
    for tile, query, head in np.ndindex(q.shape[:3]):
        scores = k[tile, :, head] @ q[tile, query, head] / np.sqrt(q.shape[-1])
        scores = compute_softmax(scores) if double_softmax else scores
        foreground, head_values = mask[tile] > 0, v[tile, :, head]
        output[tile, query, head] = (
            compute_softmax(scores[foreground]) @ head_values[foreground]
            if foreground.any()
            else head_values.mean(0)
        )
    return output.reshape(queries.shape)


def generate_cases():
    """Yield (q, k, v, mask, head_count), with empty, full, one-key and mixed masks per batch."""
    rng = np.random.default_rng(0)
    for head_count, query_count, key_count, key_std in [
        (8, 7, 1024, 1), (2, 7, 196, 3), (1, 1, 1, 1),
        (3, 2, 31, 60), (1, 5, 33, 250), (1, 3, 4099, 2),
    ]:  # fmt: skip
        q, k, v = (
            rng.normal(0, std, (5, token_count, 16 * head_count)).astype(np.float16)
            for token_count, std in ((query_count, key_std), (key_count, key_std), (key_count, 1))
        )
        mask = rng.normal(size=(5, key_count)).astype(np.float32)
        mask[0], mask[1], mask[2], mask[2, -1] = 0, 1e30, -1e30, 1e-30
        yield q, k, v, mask, head_count
