"""The minimum per-feature scores of a usable model."""

from dataclasses import dataclass
from enum import Enum

from mapsam_runtime.errors import InputError


class QualityMetric(Enum):
    KAPPA = "Cohen's kappa on the training labels", 0.2  # Constant or random predictions score 0.
    TEACHER_IOU = "IoU with the teacher", 0.5  # The lower of foreground and background IoU
    PRECISION_RECALL = "precision or recall on the validation labels", 0.5  # The lower of the two

    def __init__(self, description: str, min_score: float) -> None:
        self.description, self.min_score = description, min_score


class QualityGateError(InputError):
    """The trained model was not written, because it failed the quality gate."""


@dataclass(frozen=True)
class QualityGateResult:
    metric: QualityMetric
    scores: dict[str, float]  # By feature

    @property
    def failed_features(self) -> list[str]:
        return [name for name, score in self.scores.items() if score < self.metric.min_score]

    def describe_failure(self) -> str:
        name, score = min(self.scores.items(), key=lambda item: item[1])
        return (
            f"{self.metric.description} is {score:.2f} for {name} (minimum {self.metric.min_score})"
        )
