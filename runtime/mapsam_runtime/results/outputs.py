"""The output files of a sheet."""

from dataclasses import dataclass
from enum import Enum, auto

from mapsam_runtime.model import GeometryType
from mapsam_runtime.options import VECTOR_FORMATS, SheetOptions


class Dependency(Enum):
    """The data that an output is computed from."""

    PREDICTION = auto()
    SHEET_AND_MASK = auto()
    MASK = auto()


@dataclass(frozen=True)
class Output:
    """The file `<sheet>.<feature>.<name>.<extension>`."""

    name: str
    extension: str
    dependency: Dependency

    @property
    def suffix(self) -> str:
        return f"{self.name}.{self.extension}"

    @property
    def all_suffixes(self) -> tuple[str, str]:
        """GDAL writes a CRS that GeoTIFF cannot represent to an .aux.xml sidecar."""
        return self.suffix, f"{self.suffix}.aux.xml"


MASK = Output("mask", "tif", Dependency.PREDICTION)
PROBABILITIES = Output("probabilities", "tif", Dependency.PREDICTION)
# Probabilities quantised to 32 values, which compress well, for `vectorise` to read.
CONFIDENCE = Output("confidence", "tif", Dependency.PREDICTION)
PREVIEW = Output("preview", "png", Dependency.SHEET_AND_MASK)
REVIEW_IMAGE = Output("review", "jpg", Dependency.SHEET_AND_MASK)
VECTORS = {
    (geometry_type, extension): Output(geometry_type.value, extension, Dependency.MASK)
    for geometry_type in GeometryType
    for extension in VECTOR_FORMATS
}
ALL_OUTPUTS = (MASK, PROBABILITIES, CONFIDENCE, PREVIEW, REVIEW_IMAGE, *VECTORS.values())
ALL_SUFFIXES = tuple(suffix for output in ALL_OUTPUTS for suffix in output.all_suffixes)
RECORD_SUFFIX = "record.json"


def select_outputs(options: SheetOptions) -> list[Output]:
    outputs = [MASK, PROBABILITIES] if options.probabilities else [MASK]
    if options.previews:
        outputs += [PREVIEW, REVIEW_IMAGE]
    for geometry_type in options.geometry_types:
        outputs.append(VECTORS[geometry_type, options.vector_format])
    return outputs
