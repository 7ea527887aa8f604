"""Typed progress events. This module must not import PyTorch: the studio's server uses it."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Phase(Enum):
    """A phase of a training run. The value is its default status message."""

    READING_LABELS = "Reading the labels"
    READING_SHEETS = "Reading the sheets"
    TRAINING_TEACHER = "Training the teacher"
    TRAINING_MAPSAM_TEACHER = "Training MapSAM as a second teacher"
    PSEUDO_LABELLING = "The teacher is labelling the sheets"
    ACTIVE_LEARNING = "The teacher is labelling uncertain patches"
    TRAINING = "Training"
    SAVING = "Saving the model"


@dataclass(frozen=True)
class ProgressEvent:
    phase: Phase
    fraction: float  # Of the whole run, from 0 to 1
    status_message: str
    step: int = 0  # Completed optimiser steps, in `Phase.TRAINING`


class ValidationSource(Enum):
    """The origin of the samples that a model is scored on."""

    NONE = auto()
    VALIDATION_SET = auto()
    HOLDOUT = auto()
    TEMPORARY_HOLDOUT = auto()  # Scored half-way through the run, then added to the training set
    TEACHER = auto()  # Held-out pseudo-labels
    INCREMENTAL_MODEL = auto()  # The scores are those of the studio's incremental model.


class IncrementalStatus(StrEnum):
    TRAINING = auto()
    IDLE = auto()
    INVALID_LABELS = auto()


@dataclass(frozen=True)
class IncrementalProgress:
    status: IncrementalStatus
    fraction: float = 0.0
    error_message: str = ""  # Set with `INVALID_LABELS`
