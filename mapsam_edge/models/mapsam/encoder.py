"""SAM's image encoder, in an equivalent form that standard fused attention can run."""

import torch
from segment_anything.modeling import ImageEncoderViT
from segment_anything.modeling.image_encoder import Block
from torch import Tensor, nn
from torch.nn import functional

from mapsam_edge.models import resize
from mapsam_edge.models.mapsam.config import NetworkConfig, SamConfig
from mapsam_edge.models.mapsam.dora import DoRA
from mapsam_edge.models.mapsam.windows import WindowPartition, compute_window_order

SAM_MEAN = (123.675, 116.28, 103.53)
SAM_STD = (58.395, 57.12, 57.375)
_MAX_SCORES_PER_CHUNK = 2 * 1024 * 1024


def _build_frozen_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = (nn.Parameter(x, requires_grad=False) for x in (weight, bias))
    return layer


def _slice_qkv(qkv: nn.Linear, index: int, scale: float = 1.0) -> nn.Linear:
    weight, bias = qkv.weight.chunk(3)[index], qkv.bias.chunk(3)[index]
    return _build_frozen_linear(weight * scale, bias * scale)


class FoldedBlock(nn.Module):
    """One transformer block, with the position bias folded into the attention's product."""

    position_table: Tensor

    def __init__(self, block: Block, grid_size: int, rank: int) -> None:
        super().__init__()
        self.is_global = block.window_size == 0
        self.head_count = block.attn.num_heads
        self.norm1, self.norm2, self.mlp = block.norm1, block.norm2, block.mlp
        query, value = _slice_qkv(block.attn.qkv, 0), _slice_qkv(block.attn.qkv, 2)
        # SAM scales the scores but not their position bias, so the scale is folded into the keys.
        self.key = _slice_qkv(block.attn.qkv, 1, block.attn.scale)
        self.query: DoRA | nn.Linear = DoRA(query, rank) if rank else query
        self.value: DoRA | nn.Linear = DoRA(value, rank) if rank else value
        self.projection = block.attn.proj

        tables = torch.stack([block.attn.rel_pos_h, block.attn.rel_pos_w])
        if self.is_global:
            tables = resize.build_bilinear_matrix(tables.shape[1], 2 * grid_size - 1) @ tables
        self.register_buffer("position_table", tables.flatten(0, 1), persistent=False)

    def forward(self, x: Tensor, windows: WindowPartition, use_sdpa: bool) -> Tensor:
        x = x + self.projection(self._run_attention(self.norm1(x), windows, use_sdpa))
        output: Tensor = x + self.mlp(self.norm2(x))
        return output

    def _append_position_bias(self, queries: Tensor, windows: WindowPartition) -> Tensor:
        """Append the query bias per key row and column. `tables` is (tokens, D, 2 * window)."""
        tables = self.position_table[windows.table_indices].transpose(1, 2)
        token_queries = queries.transpose(0, 1).flatten(1, 2)  # (tokens, N * heads, D)
        bias = (token_queries @ tables).unflatten(1, (-1, self.head_count)).transpose(0, 1)
        return torch.cat([queries, bias], -1)

    def _run_attention(self, x: Tensor, windows: WindowPartition, use_sdpa: bool) -> Tensor:
        # Each is (N, tokens, heads, D), where D is the head size.
        queries, keys, values = (
            layer(x).unflatten(-1, (self.head_count, -1))
            for layer in (self.query, self.key, self.value)
        )
        queries = self._append_position_bias(queries, windows)
        token_counts = [group.token_count for group in windows.groups]
        splits = (tensor.split(token_counts, 1) for tensor in (queries, keys, values))
        outputs = []
        for group, q, k, v in zip(windows.groups, *splits, strict=True):
            k, v = group.gather_keys(k, self.key.bias), group.gather_keys(v, self.value.bias)
            q, k, v = (tensor.transpose(1, 2) for tensor in (group.gather_queries(q), k, v))
            k = torch.cat([k, group.one_hot_positions.to(k.dtype).expand(*k.shape[:2], -1, -1)], -1)
            output = (_run_fused_attention if use_sdpa else _run_chunked_attention)(q, k, v)
            outputs.append(group.merge_outputs(output.transpose(1, 2)))
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _run_chunked_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In training, process heads in chunks whose scores fit in the CPU cache."""
    chunk_size = max(1, _MAX_SCORES_PER_CHUNK // (q.shape[2] * k.shape[2]))
    if not q.requires_grad or chunk_size >= q.shape[0] * q.shape[1]:
        return (q @ k.mT).softmax(-1) @ v
    chunks = zip(*(x.flatten(0, 1).split(chunk_size) for x in (q, k, v)), strict=True)
    output = torch.cat([(query @ key.mT).softmax(-1) @ value for query, key, value in chunks])
    return output.view(*q.shape[:3], -1)


def _run_fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """GPU kernels need `q`, `k` and `v` to have one head size, a multiple of 32."""
    head_size = q.shape[-1] + -q.shape[-1] % 32
    queries, keys, values = (
        x if x.shape[-1] == head_size else functional.pad(x, (0, head_size - x.shape[-1]))
        for x in (q, k, v)
    )
    output = functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    return output[..., : v.shape[-1]]


class Encoder(nn.Module):
    """uint8 RGB tiles (N, tile, tile, 3) -> FP32 features (N, output blocks, tokens, channels)."""

    resize_matrix: Tensor
    position_embedding: Tensor
    token_order: Tensor
    raster_order: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, vit: ImageEncoderViT, sam_config: SamConfig, config: NetworkConfig) -> None:
        super().__init__()
        vit.requires_grad_(False)
        self.output_blocks, self.window_size = config.taps, sam_config.window_size
        self.grid_size = grid_size = config.input_size // sam_config.patch_size
        self.patch_embedding, self.neck = vit.patch_embed.proj, vit.neck
        neck_weight = vit.neck[0].weight.flatten(1)
        self.neck[0] = _build_frozen_linear(neck_weight, torch.zeros(len(neck_weight)))
        blocks = vit.blocks[: config.taps[-1] + 1]
        self.blocks = nn.ModuleList(FoldedBlock(block, grid_size, config.rank) for block in blocks)

        uses_bgr = config.pixels == "released"
        if uses_bgr:  # The released code passes BGR pixels.
            self.patch_embedding.weight.data = self.patch_embedding.weight.flip(1)
        token_order = compute_window_order(grid_size, sam_config.window_size)
        position_matrix = resize.build_bilinear_matrix(sam_config.grid_size, grid_size)
        position_embedding = resize.resize_images(
            vit.pos_embed[0].permute(2, 0, 1), position_matrix
        )
        buffers = {
            "mean": torch.tensor((0.0,) * 3 if uses_bgr else SAM_MEAN),
            "std": torch.tensor((255.0,) * 3 if uses_bgr else SAM_STD),
            "resize_matrix": resize.build_spline_matrix(config.tile_size, config.input_size)
            @ resize.build_mean_matrix(config.tile_size, config.downsample_factor),
            "position_embedding": position_embedding.flatten(1).T[token_order].contiguous(),
            "token_order": token_order,
            "raster_order": token_order.argsort(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.set_attention_layout(for_gpu=False)

    def set_attention_layout(self, *, for_gpu: bool) -> None:
        """Minimise kernel launches if `for_gpu`, else FLOPs. The results are equal."""
        self.for_gpu = for_gpu
        token_order, device = self.token_order.cpu(), self.token_order.device
        self.local_windows, self.global_windows = (
            WindowPartition(token_order, self.grid_size, window_size, not for_gpu).to(device)
            for window_size in (self.window_size, self.grid_size)
        )

    def merge_dora(self) -> None:
        for block in self.blocks:
            for name, layer in block.named_children():
                if isinstance(layer, DoRA):
                    setattr(block, name, layer.merge_weights())

    def forward(self, tiles: Tensor) -> Tensor:
        images = (tiles.to(self.mean.dtype) - self.mean) / self.std
        images = resize.resize_images(images.permute(0, 3, 1, 2), self.resize_matrix)
        x = self.patch_embedding(images).flatten(2).transpose(1, 2)
        x = x.index_select(1, self.token_order) + self.position_embedding  # (N, tokens, width)
        block_features = []
        for index, block in enumerate(self.blocks):
            windows = self.global_windows if block.is_global else self.local_windows
            x = block(x, windows, self.for_gpu)
            if index in self.output_blocks:
                block_features.append(self._run_neck(x))
        return torch.stack(block_features, 1).to(torch.float32)

    def _run_neck(self, x: Tensor) -> Tensor:
        projection, norm1, convolution, norm2 = self.neck
        x = norm1(projection(x)).index_select(1, self.raster_order)
        x = convolution(x.unflatten(1, (self.grid_size, self.grid_size)).permute(0, 3, 1, 2))
        features: Tensor = norm2(x.permute(0, 2, 3, 1).flatten(1, 2))
        return features
