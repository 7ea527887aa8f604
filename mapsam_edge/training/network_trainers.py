"""The batches and the loss of each network architecture."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn import functional

from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.cell_network import TILE_SIZES, CellNetwork
from mapsam_edge.models.mapsam.dora import DoRA
from mapsam_edge.models.mapsam.network import MapSam
from mapsam_edge.training import losses, presets
from mapsam_edge.training.augmentation import CropSampler
from mapsam_edge.training.prediction import enable_autocast, select_autocast_dtype
from mapsam_edge.training.sampling import count_valid_pixels
from mapsam_edge.training.trainer import Trainer
from mapsam_runtime.model import Model, TileSizes

CROP_SIZE, BATCH_SIZE = 160, 8
_MIN_LABELLED_CROP_COUNT = 2  # Per batch, regardless of the pseudo-labelled area


class UNetTrainer(Trainer):
    """Trains the thin network or the ResNet teacher on labelled and pseudo-labelled samples."""

    network: CellNetwork

    def __init__(
        self,
        network: CellNetwork,
        model: Model,
        samples: Sequence[Sample],
        budget: presets.Budget,
        seed: int,
        learning_rate: float = presets.THIN_LEARNING_RATE,
        consistency_weight: float = 0.0,
    ) -> None:
        network.to(memory_format=torch.channels_last)
        for layer in network.modules():
            # At momentum 0.1, the running statistics of a run under 30 steps lag its weights.
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = (
                    min(1.0, max(0.1, 3 / budget.max_steps)) if budget.max_steps else 0.1
                )
        schedule = presets.Schedule(learning_rate, weight_decay=0.02, ema_fraction=0.05)
        model = structs.replace(model, tiles=TILE_SIZES)
        super().__init__(network, model, {network: 1.0}, schedule, budget)
        self._samples, self._seed, self._consistency_weight = samples, seed, consistency_weight
        self.set_pseudo_labelled_samples([])

    def set_labelled_samples(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self.set_pseudo_labelled_samples(self.pseudo_labelled_samples)

    def set_pseudo_labelled_samples(self, samples: Sequence[Sample]) -> None:
        """Divide each batch between the two sets of samples in proportion to their areas."""
        self.pseudo_labelled_samples, labelled_count = samples, 0
        if labelled_area := count_valid_pixels(self._samples):
            crop_count = BATCH_SIZE * labelled_area / (labelled_area + count_valid_pixels(samples))
            labelled_count = max(_MIN_LABELLED_CROP_COUNT, round(crop_count))
        streams = (self._samples, labelled_count), (samples, BATCH_SIZE - labelled_count)
        self._samplers = {
            CropSampler(stream, CROP_SIZE, presets.UNET_AUGMENTATION, 2 * self._seed + index): count
            for index, (stream, count) in enumerate(streams)
            if stream and count
        }

    def compute_loss(self, step: int) -> Tensor:
        batches = [sampler.sample_batch(step, count) for sampler, count in self._samplers.items()]
        columns = zip(*batches, strict=True)
        tiles, labels, valid_masks = (torch.cat(column).to(self.device) for column in columns)
        rng = np.random.default_rng((self._seed, step))
        shift_y, shift_x = rng.integers(1, losses.MAX_CONSISTENCY_SHIFT, 2).tolist()
        if self._consistency_weight:  # Append a shifted copy of the last crop.
            tiles = torch.cat([tiles, tiles[-1:].roll((shift_y, shift_x), (1, 2))])
        with enable_autocast(self.device):
            logits = self.network.compute_logits(tiles)
        weights = valid_masks * losses.compute_gap_weights(labels, self.model)
        loss = losses.CROSS_ENTROPY_DICE_LOSS(logits[:BATCH_SIZE], labels, weights)
        if self._consistency_weight:
            view_logits = logits[-2], logits[-1].roll((-shift_y, -shift_x), (1, 2))
            loss += self._consistency_weight * losses.compute_consistency_loss(*view_logits)
        return loss


class MapSamTrainer(Trainer):
    network: MapSam

    def __init__(
        self,
        network: MapSam,
        model: Model,
        samples: Sequence[Sample],
        budget: presets.Budget,
        seed: int,
        preset: presets.Preset,
    ) -> None:
        network.encoder.set_attention_layout(for_gpu=next(network.parameters()).is_cuda)
        lr_multipliers: dict[nn.Module, float] = {network.encoder: 1.0, network.prompts: 1.0}
        lr_multipliers[network.decoder] = preset.decoder_rate_scale
        model = structs.replace(model, tiles=TileSizes.from_fixed_size(preset.network.tile_size))
        super().__init__(network, model, lr_multipliers, preset.schedule, budget)
        if dtype := select_autocast_dtype(self.device):
            # Autocast would otherwise convert these frozen weights in every step.
            adapted_layers = {layer.base for layer in network.modules() if isinstance(layer, DoRA)}
            for layer in network.encoder.modules():
                if isinstance(layer, nn.Linear) and layer not in adapted_layers:
                    layer.to(dtype)
        self.preset, self._seed = preset, seed
        self.set_labelled_samples(samples)

    def set_labelled_samples(self, samples: Sequence[Sample]) -> None:
        tile_size = self.preset.network.tile_size
        self._sampler = CropSampler(samples, tile_size, self.preset.augmentation, self._seed)

    def compute_loss(self, step: int) -> Tensor:
        """Sum the losses on the final and the coarse mask, both at the size of the logits."""
        tiles, labels, weights = self._sampler.sample_batch(step, self.preset.batch_size)
        if self.preset.optimises_geometry:
            weights = weights * losses.compute_gap_weights(labels, self.model)
        with enable_autocast(self.device):
            _, logits, coarse_logits = self.network.predict_with_logits(tiles.to(self.device))
        resize = partial(functional.interpolate, size=logits.shape[2:], mode="bilinear")
        labels = resize(labels.to(self.device), antialias=True)
        weights = resize(weights.to(self.device), antialias=True)
        final_loss = self.preset.loss(logits, labels, weights)
        coarse_loss = self.preset.loss(resize(coarse_logits), labels, weights)
        return final_loss + self.preset.coarse_loss_weight * coarse_loss
