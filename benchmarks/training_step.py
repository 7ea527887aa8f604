"""The time of one training step, with this encoder and with `segment-anything`'s.

python -m benchmarks.training_step
"""

from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from benchmarks.baseline import build_reference_encoder, convert_to_images
from benchmarks.common import build_mosaic, measure_seconds, print_row
from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.checkpoint import build_network
from mapsam_edge.models.pretrained import load_base
from mapsam_edge.training.network_trainers import MapSamTrainer
from mapsam_edge.training.presets import PRESETS, Budget
from mapsam_runtime.model import Model, TileSizes

BATCH_SIZE = 2


class ReferenceDoRA(nn.Module):
    """DoRA as in the authors' code, which recomputes the `qkv` weight in every step."""

    def __init__(self, weight, rank):
        super().__init__()
        width = weight.shape[1]
        self.a = nn.Parameter(torch.randn(2, width, rank) / rank**0.5)
        self.b = nn.Parameter(torch.zeros(2, rank, width))
        self.magnitude = nn.Parameter(weight.view(3, width, width)[::2].norm(dim=1, keepdim=True))

    def forward(self, weight):
        projections = weight.view(3, -1, weight.shape[1])
        direction = projections[::2] + self.a @ self.b
        query, value = self.magnitude * direction / direction.norm(dim=1, keepdim=True)
        return torch.cat([query, projections[1], value])


class ReferenceEncoder(nn.Module):
    def __init__(self, base, config):
        super().__init__()
        self.vit, self.config = build_reference_encoder(base, config.input_size), config
        for block in self.vit.blocks:
            dora = ReferenceDoRA(block.attn.qkv.weight, config.rank)
            parametrize.register_parametrization(block.attn.qkv, "weight", dora)

    def set_attention_layout(self, for_gpu):
        """Do nothing: this encoder has one layout."""

    def forward(self, tiles):
        images, taps = convert_to_images(tiles, self.config.input_size), []
        tokens = self.vit.patch_embed(images) + self.vit.pos_embed
        for index, block in enumerate(self.vit.blocks):
            tokens = block(tokens)
            if index in self.config.taps:
                taps.append(self.vit.neck(tokens.permute(0, 3, 1, 2)).flatten(2).mT)
        return torch.stack(taps, 1)


def create_step_function(base, preset, use_reference_encoder):
    network = build_network(preset.network, base)
    if use_reference_encoder:
        network.encoder = ReferenceEncoder(base, preset.network)
    pixels = build_mosaic(224 * BATCH_SIZE, 224)
    mask = pixels[..., :1] < 80
    samples = [Sample("mosaic", pixels, mask * np.uint8(255), np.ones_like(mask))]
    model = Model(("dark_pixels",), TileSizes.from_fixed_size(224))
    preset = replace(preset, batch_size=BATCH_SIZE)
    step_iter = MapSamTrainer(network, model, samples, Budget(100), 0, preset).iterate_steps()
    next(step_iter)  # Warm-up
    return lambda: next(step_iter)


if __name__ == "__main__":
    base = load_base()
    print_row("Seconds per tile", "Reference encoder", "mapsam-edge", "Ratio")
    for name, preset in PRESETS.items():
        step_functions = [
            create_step_function(base, preset, use_reference) for use_reference in (True, False)
        ]
        # Interleaved, so that changes in machine load affect both equally.
        timings = [list(map(measure_seconds, step_functions)) for _ in range(7)]
        reference_seconds, step_seconds = np.median(timings, 0) / BATCH_SIZE
        title = f"{name}, {preset.network.input_size} px"
        print_row(title, reference_seconds, step_seconds, reference_seconds / step_seconds)
