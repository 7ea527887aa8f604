"""Model metadata: features, tile sizes, label statistics and the stages of the network."""

import re
from collections.abc import Collection, Sequence
from enum import StrEnum, auto
from typing import Self

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from mapsam_runtime.errors import InputError

INPUT_NAME = "tiles"
# (N, features, H, W): float32 from 0 to 1, or uint8. Format 1 has no feature axis.
OUTPUT_NAME = "probabilities"
MAX_FEATURES = 32
DEFAULT_LINE_WIDTH = 8.0  # Pixels, for a line feature with no `GeometryStats`


class GeometryType(StrEnum):
    LINES = auto()
    POLYGONS = auto()


class TileSizes(Struct, frozen=True):
    """Tile sides in pixels, in multiples of `step`. The field names are public and stored keys."""

    smallest: int
    largest: int
    step: int
    overlap: int  # Between adjacent tiles, to prevent seams

    @classmethod
    def from_fixed_size(cls, tile_size: int) -> Self:
        return cls(tile_size, tile_size, step=tile_size, overlap=tile_size // 7)

    @property
    def default_size(self) -> int:
        """The tile size for checks and scores: 224 px, as in MapSAM, if the model supports it."""
        return min(self.largest, self.round_up_size(224))

    @property
    def is_fixed(self) -> bool:
        """If False, predictions are the same in any window whose origin is a multiple of `step`."""
        return self.smallest == self.largest

    def scale_by(self, factor: int) -> Self:
        return type(self)(*(factor * size for size in astuple(self)))

    def round_up_size(self, length: int) -> int:
        """Round `length` up to a multiple of `step` that is at least `smallest`."""
        return max(self.smallest, length + -length % self.step)


class GeometryStats(Struct, frozen=True):
    """Statistics of a feature's labelled geometries, in pixels of the training scans."""

    geometry_type: GeometryType = field(name="kind")
    width: float  # 2 * area / perimeter
    median_area: float = field(name="size")
    min_area: float = field(name="smallest")  # Smaller components are noise.
    min_hole_area: float = field(name="smallest_hole")  # Smaller holes are noise.
    min_neck_width: float = field(name="neck")
    # The largest tolerance at which simplified outlines do not touch their neighbours
    simplify_tolerance: float = field(name="wall_tolerance")

    def scale_by(self, factor: float) -> Self:
        return replace(
            self,
            width=self.width * factor,
            median_area=self.median_area * factor**2,
            min_area=self.min_area * factor**2,
            min_hole_area=self.min_hole_area * factor**2,
            min_neck_width=self.min_neck_width * factor,
            simplify_tolerance=max(1.0, self.simplify_tolerance * factor),
        )


class Model(Struct, frozen=True):
    features: tuple[str, ...]
    tiles: TileSizes
    ppi: float | None = None  # Scan resolution of the training data
    metres_per_pixel: float | None = None  # Ground resolution of the training data
    # The network downsamples its input, and upsamples its output, by this factor.
    downsample_factor: int = field(name="reduction", default=1)
    geometry_stats: tuple[GeometryStats, ...] = field(name="forms", default=())  # Per feature

    def __post_init__(self) -> None:
        validate_feature_names(self.features)
        if self.ppi is not None and not 0 < self.ppi < 1e5:
            raise InputError(f"--ppi must be above 0 and below 100000; got {self.ppi}.")

    def get_geometry_stats(self, feature: str) -> GeometryStats | None:
        return self.geometry_stats[self.features.index(feature)] if self.geometry_stats else None

    @property
    def display_name(self) -> str:
        return ", ".join(self.features)


def validate_feature_names(features: Sequence[str], option: str | None = "--feature") -> None:
    """Feature names are used in file and layer names. Error messages mention `option`, if any."""
    hint = f" with {option}" if option else ""
    for feature in features:
        if not re.fullmatch(r"\w([\w -]{0,58}\w)?", feature):
            raise InputError(
                f"The feature name {feature!r} cannot be part of a file name; use at most 60 "
                f"letters, digits, spaces and hyphens{hint}."
            )
    if len({feature.casefold() for feature in features}) < len(features):
        raise InputError(f"Duplicate feature name in {', '.join(features)}; use unique names.")
    if len(features) > MAX_FEATURES:
        raise InputError(f"Got {len(features)} features; select at most {MAX_FEATURES}{hint}.")


def to_feature_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Normalise the `value` of a keyword that accepts one name or a sequence of names."""
    return (value,) if isinstance(value, str) else tuple(value or ())


def sanitise_feature_name(text: str) -> str:
    """Convert a file or directory name to a valid feature name."""
    return re.sub(r"[^\w -]+", "-", text)[:60].strip(" -") or "feature"


class Stage(Struct, frozen=True):
    """One ONNX graph. Stages are connected by tensor name."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    graphs: dict[str, str] = {}  # Variant -> file name in the bundle
    is_compute_heavy: bool = field(name="heavy", default=False)  # Benefits from BF16 or INT8
    # Outputs that the backend check ignores, because tie-breaking may differ between backends
    unchecked_outputs: Sequence[str] = field(name="unchecked", default=())
    has_uint8_output: bool = field(name="in_levels", default=False)  # Instead of float32


def select_stages(
    stages: Sequence[Stage], input_names: Collection[str], output_names: Collection[str]
) -> list[Stage]:
    """Return the stages, in execution order, that compute `output_names` from `input_names`."""
    missing_names, selected_stages = set(output_names) - set(input_names), []
    for stage in reversed(stages):
        if missing_names & set(stage.outputs):
            selected_stages.append(stage)
            missing_names |= set(stage.inputs) - set(input_names)
    return selected_stages[::-1]
