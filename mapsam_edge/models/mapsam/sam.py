"""`segment-anything`'s unmodified modules, built from a `SamConfig`."""

from functools import partial

from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, TwoWayTransformer
from torch import nn

from mapsam_edge.models.mapsam.config import SamConfig


def build_vit(config: SamConfig) -> ImageEncoderViT:
    return ImageEncoderViT(
        img_size=config.grid_size * config.patch_size,
        patch_size=config.patch_size,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.head_count,
        out_chans=config.embedding_dim,
        norm_layer=partial(nn.LayerNorm, eps=1e-6),
        use_rel_pos=True,
        window_size=config.window_size,
        global_attn_indexes=config.global_blocks,
    )


def build_prompt_encoder(config: SamConfig, input_size: int) -> PromptEncoder:
    grid_shape = (input_size // config.patch_size,) * 2
    return PromptEncoder(
        config.embedding_dim, grid_shape, (input_size, input_size), mask_in_chans=16
    )


def build_mask_decoder(config: SamConfig) -> MaskDecoder:
    """Build the decoder with one mask token instead of SAM's four."""
    return MaskDecoder(
        transformer_dim=config.embedding_dim,
        transformer=TwoWayTransformer(
            2, config.embedding_dim, num_heads=8, mlp_dim=config.decoder_mlp_dim
        ),
        num_multimask_outputs=0,
        iou_head_hidden_dim=config.embedding_dim,
    )
