"""The configuration of a training run."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mapsam_edge.common.progress import MessageCallback, ignore_progress
from mapsam_edge.inference.segmenter import Segmenter
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.training.events import Phase, ProgressEvent
from mapsam_edge.training.presets import MapSamOptions
from mapsam_runtime.backends.cuda.targets import Target
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """`api.train` and `api.distil` document the fields."""

    output_path: Path
    data_paths: Sequence[StrPath] = ()
    sheet_paths: Sequence[StrPath] = ()
    validation_path: StrPath | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    features: tuple[str, ...] = ()  # If empty, inferred from the labels
    downsample_factor: int | None = None  # If None, selected from the labels
    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    initial_model_path: Path | None = None
    backbone_path: Path | None = None
    base_path: Path | None = None
    mapsam_options: MapSamOptions = field(default_factory=MapSamOptions)
    keep_samples: bool = False
    teacher: Segmenter | None = None  # If set, the run distils this model.
    engine_target: Target | None = None
    on_progress: Callable[[ProgressEvent], None] = lambda event: None
    log_message: MessageCallback = ignore_progress
    start_time: float = field(default_factory=lambda: time.monotonic())

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise InputError("--minutes and --steps each set the length of the run; pass only one.")
        for name, value in (("minutes", self.minutes), ("steps", self.steps)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} is {value}; use a number above 0.")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"--seed is {self.seed}; use an integer from 0 to 2**63 - 1.")
        if self.teacher and self.teacher.path.resolve() == self.output_path.resolve():
            raise InputError(f"{self.output_path}: this is the teacher; set -o to another path.")

    @property
    def writes_bundle(self) -> bool:
        return self.teacher is not None or self.output_path.suffix.lower() == ".mapsam"

    @property
    def total_seconds(self) -> float:
        return 60 * (self.minutes or math.inf)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def get_sibling_path(self, suffix: str) -> Path:
        return self.output_path.with_name(self.output_path.name + suffix)

    def report_progress(self, phase: Phase, progress_fraction: float, message: str = "") -> None:
        self.on_progress(ProgressEvent(phase, progress_fraction, message or phase.value))
