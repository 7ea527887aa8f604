"""The training loop: a schedule fitted to a budget, EMA weights, callbacks and resuming."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.weights import read_tensor_file
from mapsam_edge.training.prediction import create_predictor, select_autocast_dtype
from mapsam_edge.training.presets import Budget, Schedule
from mapsam_runtime.arrays import Array, Pixels
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import atomic_write
from mapsam_runtime.model import Model
from mapsam_runtime.tiling.pipeline import predict_image

SAVE_INTERVAL_SECONDS = 30.0

type Weights = dict[str, Tensor]
type Scores = dict[str, float]  # "iou" and geometry scores; empty for a feature with no foreground


@dataclass
class TrainerState:
    """The resumable state. Only tensors and built-in types load with `weights_only`."""

    ema_weights: Weights
    max_seconds: float | None  # The time limit
    step: int = 0
    elapsed_seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    completed_callback_count: int = 0
    # Validation
    validation_curve: list[tuple[int, float]] = field(default_factory=list)  # (step, IoU)
    best_step: int = 0
    best_score: float = 0.0
    best_weights: Weights | None = None
    feature_scores: list[Scores] = field(default_factory=list)
    recall_precision: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Pseudo-labels
    self_training_weights: Weights | None = None
    labelled_patch_hashes: list[str] = field(default_factory=list)
    validation_groups: list[str] = field(default_factory=list)  # Sheet URIs or patch hashes


class Callback(NamedTuple):
    """Called once, at `progress_fraction` of the budget. A resumed run does not repeat the call."""

    progress_fraction: float
    function: Callable[[], None]


class Trainer(ABC):
    """Trains `network` in place, on the device that holds it."""

    def __init__(
        self,
        network: nn.Module,
        model: Model,
        lr_multipliers: dict[nn.Module, float],
        schedule: Schedule,
        budget: Budget,
    ) -> None:
        """`lr_multipliers` maps each trained module to a factor on the scheduled learning rate."""
        groups = []
        for module, multiplier in lr_multipliers.items():
            parameters = [weight for weight in module.parameters() if weight.requires_grad]
            groups.append({"params": parameters, "scale": multiplier})
        self.network, self.model, self.schedule = network, model, schedule
        self.device = next(network.parameters()).device
        self.optimiser = torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
        is_fp16 = select_autocast_dtype(self.device) == torch.float16
        self.scaler = torch.GradScaler(self.device.type, enabled=is_fp16)
        frozen_keys = {key for key, value in network.named_parameters() if not value.requires_grad}
        weights = network.state_dict()
        self.weights = {key: weight for key, weight in weights.items() if key not in frozen_keys}
        self.state = TrainerState(copy_weights(self.weights, self.device), budget.max_seconds)
        self.max_steps = budget.max_steps
        self.reserved_seconds = 0.0  # Of the time limit, for the final validation
        self._resume_path: Path | None = None
        self.resume_key = ""

    @abstractmethod
    def set_labelled_samples(self, samples: Sequence[Sample]) -> None: ...

    @abstractmethod
    def compute_loss(self, step: int) -> Tensor: ...

    @property
    def progress(self) -> float:
        """The fraction of the budget that is used, from 0 to 1."""
        step_fraction = self.state.step / (self.max_steps or math.inf)
        max_seconds = self.state.max_seconds or math.inf
        available_seconds = max(max_seconds - self.reserved_seconds, max_seconds / 2)
        return min(1.0, max(step_fraction, self.state.elapsed_seconds / available_seconds))

    def predict(self, pixels: Pixels) -> Array:
        """Return uint8 probabilities (H, W, features) under the network's current weights."""
        return predict_image(create_predictor(self.network, self.model), pixels)

    def iterate_steps(self, callbacks: Sequence[Callback] = ()) -> Iterator[None]:
        """Yield after each step. Time spent by the caller counts towards the time limit."""
        state, save_time = self.state, time.monotonic()
        self._start_time = save_time - state.elapsed_seconds
        callbacks = sorted(callbacks, key=lambda callback: callback.progress_fraction)
        while self.progress < 1:
            self._train_step()
            state.elapsed_seconds = time.monotonic() - self._start_time
            for callback in callbacks[state.completed_callback_count :]:
                if self.progress < callback.progress_fraction:
                    break
                callback.function()
                state.completed_callback_count += 1
            yield
            if time.monotonic() - save_time >= SAVE_INTERVAL_SECONDS:
                self.save_state()
                save_time = time.monotonic()

    def fit(self) -> None:
        for _ in self.iterate_steps():
            pass

    @contextmanager
    def pause_schedule(self) -> Iterator[None]:
        """Deduct the block's duration from the time limit, so that `progress` does not jump."""
        state, start_time = self.state, time.monotonic()
        yield
        pause_seconds = time.monotonic() - start_time
        self._start_time += pause_seconds
        if state.max_seconds:  # With a negative limit, the loop would never end.
            state.max_seconds = max(state.max_seconds - pause_seconds, state.elapsed_seconds)

    def load_weights(self, weights: Weights) -> None:
        self.network.load_state_dict(weights, strict=False)

    @contextmanager
    def swap_weights(self, weights: Weights) -> Iterator[None]:
        """Load `weights` into the network for the duration of the block."""
        previous_weights = copy_weights(self.weights, self.device)
        self.load_weights(weights)
        try:
            yield
        finally:
            self.load_weights(previous_weights)

    def _train_step(self) -> None:
        state, schedule = self.state, self.schedule
        total_steps = state.step / self.progress if self.progress else self.max_steps or 1000
        for group in self.optimiser.param_groups:
            group["lr"] = group["scale"] * schedule.compute_learning_rate(state.step, total_steps)
        self.network.train()
        loss = self.compute_loss(state.step)
        state.losses.append(loss.item())
        if not loss.isfinite():
            raise InputError(f"The loss is {loss} at step {state.step + 1}; lower --learning-rate.")
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        if schedule.max_gradient_norm:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.network.parameters(), schedule.max_gradient_norm)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        state.step += 1

        ema_steps = max(1.0, min(schedule.ema_fraction * total_steps, state.step / 4))
        for name, ema_weight in state.ema_weights.items():
            if ema_weight.is_floating_point():
                ema_weight.lerp_(self.weights[name], 1 / ema_steps)

    def save_state(self) -> None:
        if not self._resume_path:
            return
        contents = {
            "key": self.resume_key,
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "weights": self.weights,
            "state": vars(self.state),
        }
        with atomic_write(self._resume_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(contents, file)

    def enable_resume(self, path: Path, resume_key: str) -> None:
        """Restore any state in `path`, which must match `resume_key`, and save states to `path`."""
        self._resume_path, self.resume_key = path, resume_key
        if not path.exists():
            return
        contents = read_tensor_file(path, "training state")
        if contents.get("key") != resume_key:
            raise InputError(
                f"{path}: this is an unfinished run with other data, options or version; finish "
                "it with its original command and version, or delete this file to restart."
            )
        self.optimiser.load_state_dict(contents["optimiser"])
        self.scaler.load_state_dict(contents["scaler"])
        self.load_weights(contents["weights"])
        self.state = TrainerState(**contents["state"])
        self.state.ema_weights = copy_weights(self.state.ema_weights, self.device)


def copy_weights(weights: Weights, device: torch.device | str = "cpu") -> Weights:
    return {name: weight.to(device, copy=True) for name, weight in weights.items()}
