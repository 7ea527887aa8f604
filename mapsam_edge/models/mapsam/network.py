"""MapSAM: encoder, prompt generator and decoder."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mapsam_edge.models.mapsam.config import NetworkConfig, SamConfig
from mapsam_edge.models.mapsam.decoder import Decoder
from mapsam_edge.models.mapsam.encoder import Encoder
from mapsam_edge.models.mapsam.norms import stabilise_norms
from mapsam_edge.models.mapsam.prompts import PromptGenerator
from mapsam_edge.models.mapsam.sam import build_mask_decoder, build_prompt_encoder, build_vit
from mapsam_runtime.backends.cuda.kernel import HEAD_SIZE
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME, Stage

# The stage names are MapSam's child modules. The tensor names are stored in bundles.
STAGES = (
    Stage("encoder", [INPUT_NAME], ["taps"], is_compute_heavy=True),
    Stage("prompts", ["taps"], ["coarse", "points"], unchecked_outputs=["points"]),
    Stage("decoder", ["taps", "coarse", "points"], [OUTPUT_NAME, "logits"]),
)


def _select_weights(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}


class MapSam(nn.Module):
    """MapSAM before fine-tuning, from `base_weights` with `segment-anything`'s names."""

    def __init__(
        self, base_weights: Mapping[str, Tensor], sam_config: SamConfig, config: NetworkConfig
    ) -> None:
        super().__init__()
        self.config = config
        with torch.device("meta"):
            vit = build_vit(sam_config)
        vit.load_state_dict(_select_weights("image_encoder.", base_weights), assign=True)
        prompt_encoder = build_prompt_encoder(sam_config, config.input_size)
        prompt_encoder.load_state_dict(_select_weights("prompt_encoder.", base_weights))
        mask_decoder = build_mask_decoder(sam_config)
        # The base has no mask token, hypernetwork or IoU head: these are randomly initialised.
        decoder_weights = _select_weights("mask_decoder.", base_weights)
        mask_decoder.load_state_dict(mask_decoder.state_dict() | decoder_weights)
        if config.feature_count > 1:
            mask_decoder.mask_tokens = nn.Embedding(config.feature_count, sam_config.embedding_dim)

        self.encoder = Encoder(vit, sam_config, config)
        grid_size, patch_size = self.encoder.grid_size, sam_config.patch_size
        self.prompts = PromptGenerator(
            len(config.taps), sam_config.embedding_dim, grid_size, patch_size, config.feature_count
        )
        self.decoder = Decoder(prompt_encoder, mask_decoder, config)
        stabilise_norms(self)

    def forward(self, tiles: Tensor) -> Tensor:
        """uint8 RGB (N, tile, tile, 3) -> FP32 probabilities (N, features, tile, tile)."""
        return self.predict_with_logits(tiles)[0]

    def predict_with_logits(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return probabilities, logits and coarse logits."""
        block_features = self.encoder(tiles)
        coarse_logits, points = self.prompts(block_features)
        probabilities, logits = self.decoder(block_features, coarse_logits, points)
        return probabilities, logits, coarse_logits

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """Return the tensors stored in a checkpoint: all except the frozen encoder weights."""
        frozen_keys = {key for key, weight in self.named_parameters() if not weight.requires_grad}
        return {key: weight for key, weight in self.state_dict().items() if key not in frozen_keys}

    @property
    def supports_kernel(self) -> bool:
        """Whether masked attention is enabled and has the head size of the CUDA kernel."""
        attention = self.decoder.mask_decoder.transformer.final_attn_token_to_image
        head_size = attention.internal_dim // attention.num_heads
        return self.config.masked_attention != "off" and head_size == HEAD_SIZE

    def to_half(self) -> "MapSam":
        """Convert to FP16 in place. Point selection and the resizing of logits stay in FP32."""
        self.encoder.set_attention_layout(for_gpu=True)
        for module in (self.encoder, self.prompts.heads, self.decoder.mask_decoder):
            module.half()
        return self
