"""Hyperparameters of the thin network and of MapSAM."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_args

import cv2
from msgspec import structs

from mapsam_edge.models.mapsam.config import MaskedAttention, NetworkConfig
from mapsam_edge.training.augmentation import Augmentation
from mapsam_edge.training.losses import CROSS_ENTROPY_DICE_LOSS, MaskLoss
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import Model

THIN_LEARNING_RATE = 12e-3
CONSISTENCY_WEIGHT = 0.5
_MAPSAM_AUGMENTATION = Augmentation(
    translate=True,
    rotation_probability=0.4,
    max_zoom=1.2,
    colour_jitter=0.7,
    foreground_probability=0.5,
    background_probability=0.08,
    cutmix_probability=0.3,
)
UNET_AUGMENTATION = replace(
    _MAPSAM_AUGMENTATION,
    zoom_probability=0.5,
    foreground_probability=0.3,
    interpolation=cv2.INTER_LINEAR,
)


class Budget(NamedTuple):
    """The length of a run. With both limits, the run ends when either is reached."""

    max_steps: int | None = None
    max_seconds: float | None = None


@dataclass(frozen=True)
class Schedule:
    """AdamW with a linear warm-up and a polynomial decay."""

    learning_rate: float
    weight_decay: float
    warmup_steps: int = 0  # If 0, the warm-up takes `warmup_fraction` of the run.
    warmup_fraction: float = 0.05
    ema_fraction: float = 0.0  # The time constant of the weights' EMA, as a fraction of the run
    max_gradient_norm: float | None = None

    def compute_learning_rate(self, step: int, total_steps: float) -> float:
        warmup_steps = self.warmup_steps or self.warmup_fraction * total_steps
        if step < warmup_steps:
            return self.learning_rate * min(1.0, (step + 1) / warmup_steps)
        return float(self.learning_rate * max(0.0, 1 - (step - warmup_steps) / total_steps) ** 0.9)


@dataclass(frozen=True)
class Preset:
    """The hyperparameters of a MapSAM run."""

    network: NetworkConfig
    schedule: Schedule
    loss: MaskLoss
    augmentation: Augmentation
    batch_size: int
    decoder_rate_scale: float = 1.0
    coarse_loss_weight: float = 1.0
    optimises_geometry: bool = False  # Enables gap weights and threshold tuning
    uses_holdout: bool = False  # If there is no validation set
    default_steps: int | None = None
    default_epochs: int = 1  # Passes over the labelled area, if `default_steps` is None

    def adapt_to_model(self, model: Model) -> Self:
        """The network trains at the working scale, and gets its thresholds after training."""
        thresholds = (0.0,) * len(model.features)
        network = structs.replace(self.network, thresholds=thresholds, downsample_factor=1)
        return replace(self, network=network)


PRESETS = {
    "default": Preset(
        NetworkConfig(input_size=224, rank=16, masked_attention="paper", pixels="sam"),
        Schedule(2e-3, weight_decay=0.01, ema_fraction=0.1, max_gradient_norm=1.0),
        CROSS_ENTROPY_DICE_LOSS,
        _MAPSAM_AUGMENTATION,
        batch_size=4,
        decoder_rate_scale=0.3,
        coarse_loss_weight=0.3,
        optimises_geometry=True,
        uses_holdout=True,
        default_steps=2000,
    ),
    "paper": Preset(
        NetworkConfig(masked_attention="paper"),
        Schedule(0.005, weight_decay=0.1, warmup_steps=250),
        MaskLoss(),
        Augmentation(rotation_probability=0.25, max_angle=20.0),
        batch_size=8,
        default_epochs=160,
    ),
}


@dataclass(frozen=True)
class MapSamOptions:
    """The keywords of `train` that select a preset and, unless None, override it."""

    preset: str = "default"
    tile_size: int | None = None
    input_size: int | None = None
    rank: int | None = None
    taps: tuple[int, ...] | None = None
    target_embedding: bool | None = None
    masked_attention: str | None = None
    batch: int | None = None
    learning_rate: float | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        defaults = vars(MapSamOptions())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


def build_preset(options: MapSamOptions, initial_network: NetworkConfig | None) -> Preset:
    """Apply `options`. `initial_network` is the architecture of the `--from` checkpoint."""
    overrides = options.overrides
    if not (preset := PRESETS.get(overrides.pop("preset", "default"))):
        raise InputError(f"--preset is {options.preset!r}; choose {' or '.join(PRESETS)}.")
    batch_size = overrides.pop("batch", preset.batch_size)
    learning_rate = overrides.pop("learning_rate", preset.schedule.learning_rate)
    network = structs.replace(initial_network or preset.network, **overrides)
    if initial_network and network != initial_network:
        raise InputError(f"--from fixes the network's architecture; omit {', '.join(overrides)}.")
    if batch_size < 1 or not 0 < learning_rate < 1 or not 0 <= network.rank <= 256:
        raise InputError(
            f"--batch is {batch_size}, --learning-rate {learning_rate} and --rank {network.rank}; "
            "use a batch size from 1, a learning rate between 0 and 1, and a rank from 0 to 256."
        )
    if (mode := network.masked_attention) not in get_args(MaskedAttention):
        raise InputError(f"--masked-attention is {mode!r}; choose paper, released or off.")
    schedule = replace(preset.schedule, learning_rate=learning_rate)
    return replace(preset, network=network, batch_size=batch_size, schedule=schedule)
