"""The precision and recall that training reports and the incremental model stores."""

import msgspec


class TolerantPrecisionRecall(msgspec.Struct, frozen=True):
    """Pixel recall and precision, with a distance tolerance.

    Attributes:
        found: Recall: the fraction of labelled pixels that the model predicts.
        right: Precision: the fraction of predicted pixels that are labelled.
    """

    found: float  # Both names are public and stored keys.
    right: float

    @property
    def recall(self) -> float:
        return self.found

    @property
    def precision(self) -> float:
        return self.right

    def format_summary(self, feature: str) -> str:
        return (
            f"the model detects {self.recall:.0%} of the labelled {feature} (recall), and "
            f"{self.precision:.0%} of its detections are correct (precision)"
        )
