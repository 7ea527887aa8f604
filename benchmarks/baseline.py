"""`segment-anything`'s unmodified ViT-B encoder, at the input size of MapSAM."""

import dataclasses

import torch

from mapsam_edge.models.mapsam.sam import build_vit
from mapsam_edge.models.resize import build_bilinear_matrix, resize_images


def build_reference_encoder(base, input_size=512):
    grid_size = input_size // base.config.patch_size
    weights = {
        key.removeprefix("image_encoder."): weight
        for key, weight in base.weights.items()
        if "image_encoder" in key
    }
    position_embedding = resize_images(
        weights["pos_embed"].permute(0, 3, 1, 2),
        build_bilinear_matrix(base.config.grid_size, grid_size),
    )
    weights["pos_embed"] = position_embedding.permute(0, 2, 3, 1)
    for block_index in base.config.global_blocks:
        for key in (f"blocks.{block_index}.attn.rel_pos_h", f"blocks.{block_index}.attn.rel_pos_w"):
            resize_matrix = build_bilinear_matrix(len(weights[key]), 2 * grid_size - 1)
            weights[key] = resize_matrix @ weights[key]
    encoder = build_vit(dataclasses.replace(base.config, grid_size=grid_size))
    encoder.load_state_dict(weights)
    return encoder.eval().requires_grad_(False)


def convert_to_images(tiles, input_size=512):
    images = torch.as_tensor(tiles).permute(0, 3, 1, 2) / 255
    return torch.nn.functional.interpolate(images, input_size, mode="bilinear").contiguous()
