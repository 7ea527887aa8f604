"""SAM's prompt encoder and mask decoder, with the target embedding and masked attention."""

import torch
from segment_anything.modeling import MaskDecoder, PromptEncoder
from segment_anything.modeling.transformer import Attention, TwoWayAttentionBlock
from torch import Tensor, nn

from mapsam_edge.models.mapsam.attention import compute_attention, compute_masked_attention
from mapsam_edge.models.mapsam.config import NetworkConfig
from mapsam_edge.models.resize import build_bilinear_matrix, build_output_matrix, resize_images


def _upscale_tokens(layer: nn.ConvTranspose2d, tokens: Tensor) -> Tensor:
    """(N, T, C) -> (N, T * 2 * 2, C')."""
    assert layer.bias is not None
    subpixels = tokens @ layer.weight.permute(0, 2, 3, 1).flatten(1)
    output: Tensor = subpixels.reshape(tokens.shape[0], -1, layer.out_channels) + layer.bias
    return output


class Decoder(nn.Module):
    """Block features, coarse logits and points -> FP32 probabilities and logits.

    The probabilities are (N, features, tile, tile), and the logits (N, features,
    4 * grid_size, 4 * grid_size). Each (tile, feature) pair is one batch item.
    """

    output_matrix: Tensor
    thresholds: Tensor

    def __init__(
        self, prompt_encoder: PromptEncoder, mask_decoder: MaskDecoder, config: NetworkConfig
    ) -> None:
        super().__init__()
        self.prompt_encoder, self.mask_decoder, self.config = prompt_encoder, mask_decoder, config
        self.masked_attention_function = compute_masked_attention
        self.grid_size = prompt_encoder.image_embedding_size[0]
        output_matrix = build_output_matrix(4 * self.grid_size, config.input_size, config.tile_size)
        upsample_matrix = build_bilinear_matrix(config.tile_size, config.scanned_tile_size)
        self.register_buffer("output_matrix", upsample_matrix @ output_matrix, persistent=False)
        self.register_buffer("thresholds", torch.tensor(config.thresholds)[:, None, None], False)

    def forward(
        self, block_features: Tensor, coarse_logits: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype = self.mask_decoder.iou_token.weight.dtype
        feature_count = self.config.feature_count
        embedding = block_features[:, -1:].to(dtype).expand(-1, feature_count, -1, -1).flatten(0, 1)
        mask_logits = coarse_logits.flatten(2).flatten(0, 1)  # (items, cells)
        transformer = self.mask_decoder.transformer
        with torch.autocast(block_features.device.type, enabled=False):
            token_position = self._build_tokens(points).to(dtype)  # (items, 7, C)
            image_position = self.prompt_encoder.get_dense_pe().flatten(2).mT.to(dtype)
            target_embedding = self._pool_target(embedding.detach(), mask_logits)

        tokens = token_position
        image_tokens = embedding + self.prompt_encoder.no_mask_embed.weight.to(dtype)
        for index, layer in enumerate(transformer.layers):
            if index:
                mask_token = transformer.norm_final_attn(tokens)[:, 1:2]
                mask_logits = (mask_token @ (image_tokens + image_position).mT)[:, 0].float()
            tokens = tokens + target_embedding
            tokens, image_tokens = self._run_layer(
                layer, tokens, token_position, image_tokens, image_position, mask_logits
            )
        queries, keys = tokens + token_position + target_embedding, image_tokens + image_position
        final_attention = transformer.final_attn_token_to_image
        attention_output = self._run_attention(final_attention, queries, keys, image_tokens)
        mask_token = transformer.norm_final_attn(tokens + attention_output)[:, 1:2]

        mask_weights = self.mask_decoder.output_hypernetworks_mlps[0](mask_token)
        logits = self._compute_logits(image_tokens, mask_weights)
        logits = logits.view(-1, feature_count, *logits.shape[1:])
        return (resize_images(logits, self.output_matrix) - self.thresholds).sigmoid(), logits

    def _compute_logits(self, image_tokens: Tensor, weights: Tensor) -> Tensor:
        """SAM's 2 x 2 transposed convolutions do not overlap, so they run as linear layers."""
        conv1, norm, activation, conv2, _ = self.mask_decoder.output_upscaling
        x = activation(norm(_upscale_tokens(conv1, image_tokens)))
        x = activation(_upscale_tokens(conv2, x))
        logits: Tensor = (weights @ x.mT).float()  # (N, 1, cells * 2 * 2 * 2 * 2)
        # Within a cell the order is (y, x) of conv1, then (y, x) of conv2.
        logits = logits.view(-1, self.grid_size, 2, 2, 2, 2).permute(0, 2, 4, 1, 3, 5)
        return logits.reshape(-1, 4 * self.grid_size, 4 * self.grid_size)

    def _build_tokens(self, points: Tensor) -> Tensor:
        """Return the IoU and mask tokens, two positive and two negative points, and padding."""
        prompt_encoder, mask_decoder = self.prompt_encoder, self.mask_decoder
        label_embeddings = [prompt_encoder.point_embeddings[label].weight for label in (1, 1, 0, 0)]
        point_tokens = prompt_encoder.pe_layer._pe_encoding((points + 0.5) / self.config.input_size)
        point_tokens = point_tokens + torch.cat(label_embeddings)
        token_shape = (*points.shape[:2], 1, -1)  # (N, features, one token, C)
        iou_token = mask_decoder.iou_token.weight.float().expand(token_shape)
        mask_tokens = mask_decoder.mask_tokens.weight.float()[:, None].expand(token_shape)
        padding = prompt_encoder.not_a_point_embed.weight.expand(token_shape)
        return torch.cat([iou_token, mask_tokens, point_tokens, padding], 2).flatten(0, 1)

    def _pool_target(self, embedding: Tensor, mask_logits: Tensor) -> Tensor | float:
        """(N, 1, C): the mean embedding over the coarse foreground, zero where there is none."""
        if not self.config.target_embedding:
            return 0.0
        foreground = (mask_logits[:, None] > 0).float()
        mean = foreground @ embedding.float() / foreground.sum(-1, keepdim=True).clamp(min=1)
        return mean.to(embedding.dtype)

    def _run_layer(
        self,
        layer: TwoWayAttentionBlock,
        tokens: Tensor,
        token_position: Tensor,
        image_tokens: Tensor,
        image_position: Tensor,
        mask_logits: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if layer.skip_first_layer_pe:
            tokens = self._run_attention(layer.self_attn, tokens, tokens, tokens)
        else:
            queries = tokens + token_position
            tokens = tokens + self._run_attention(layer.self_attn, queries, queries, tokens)
        tokens = layer.norm1(tokens)
        image_keys = image_tokens + image_position
        attention, queries = layer.cross_attn_token_to_image, tokens + token_position
        x = self._run_attention(attention, queries, image_keys, image_tokens, mask_logits)
        tokens = layer.norm2(tokens + x)
        tokens = layer.norm3(tokens + layer.mlp(tokens))
        attention, token_keys = layer.cross_attn_image_to_token, tokens + token_position
        x = self._run_attention(attention, image_keys, token_keys, tokens)
        return tokens, layer.norm4(image_tokens + x)

    def _run_attention(
        self, module: Attention, q: Tensor, k: Tensor, v: Tensor, mask_logits: Tensor | None = None
    ) -> Tensor:
        q, k, v = module.q_proj(q), module.k_proj(k), module.v_proj(v)
        attention_variant = self.config.masked_attention
        if mask_logits is None or attention_variant == "off":
            x = compute_attention(q, k, v, module.num_heads)
        else:
            double_softmax = attention_variant == "released"
            x = self.masked_attention_function(
                q, k, v, mask_logits, module.num_heads, double_softmax
            )
        output: Tensor = module.out_proj(x)
        return output
