"""The base class that converts unlabelled sheets to the student's training samples."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import StrEnum, auto

from mapsam_edge.inputs.patches import Patch, gather_patches
from mapsam_edge.labels.sample import Sample
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.events import Phase
from mapsam_edge.training.initialisation import InitialState
from mapsam_edge.training.network_trainers import UNetTrainer
from mapsam_edge.training.trainer import Callback
from mapsam_runtime.arrays import Array, Pixels
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.sheets.source import Source

# Maps (H, W, 3) pixels to uint8 probabilities (H, W, features).
type Teacher = Callable[[Pixels], Array]

PIXELS_PER_STEP = 10_000  # The teacher's budget in a run with `steps`
_READING_FRACTION = 0.1  # Of `minutes`, at most


class TeacherType(StrEnum):
    RESNET = auto()
    THIN = auto()  # The fallback if ResNet-18 cannot be downloaded
    MAPSAM = auto()
    INITIAL_MODEL = auto()
    BUNDLE = auto()


class PseudoLabeller(ABC):
    """Subclasses set the attributes, and choose which patches `teacher` labels and when."""

    teacher: Teacher
    teacher_types: tuple[TeacherType, ...]
    callbacks: list[Callback]  # Update the pseudo-labels while the student trains

    def __init__(self, config: TrainingConfig, initial_state: InitialState, sources: list[Source]):
        assert isinstance(initial_state.trainer, UNetTrainer)
        self.config, self.student, self._sources = config, initial_state.trainer, sources
        self.probabilities: dict[Patch, Array] = {}  # The teacher's, in labelling order

    @property
    @abstractmethod
    def progress(self) -> float:
        """The completed fraction of the whole run."""

    @abstractmethod
    def build_samples(self) -> list[Sample]:
        """Convert `probabilities` to training samples at the working scale."""

    def read_patches(self, patch_sizes: tuple[int, int], max_pixels: float, min_count: int) -> None:
        config, model, seed = self.config, self.student.model, self.config.seed
        config.report_progress(Phase.READING_SHEETS, 0)
        deadline = time.monotonic() + _READING_FRACTION * config.total_seconds
        options = SheetOptions(white_level=config.label_options.white_level)
        self.patches, self.skipped_sheets = gather_patches(
            self._sources, model, patch_sizes, max_pixels, deadline, options, seed, min_count
        )

    def label_patches(
        self, patches: Iterable[Patch], phase: Phase, should_stop: Callable[[], bool]
    ) -> None:
        for patch in patches:
            if should_stop():
                break
            self.config.report_progress(phase, self.progress)
            self.probabilities[patch] = self.teacher(patch.pixels)

    def update_student(self) -> None:
        self.student.set_pseudo_labelled_samples(self.build_samples())
