"""Per-sheet inference and vectorisation options, and their validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypedDict

from msgspec import Struct

from mapsam_runtime.errors import InputError, describe_cause
from mapsam_runtime.files import StrPath, hash_file, hash_json
from mapsam_runtime.model import GeometryStats, GeometryType, Model

VECTOR_FORMATS = ("gpkg", "geojson")
VECTOR_FILE_SUFFIXES = (".gpkg", ".geojson", ".json", ".shp")
TRANSFORMATIONS = ("order1", "order2", "order3", "spline")
_LIMITS = {"min_size": 1e12, "min_confidence": 1, "max_gap": 1e3, "max_neck": 1e3, "simplify": 100}


class PostprocessingKeywords(TypedDict, total=False):
    """Vector postprocessing, in sheet pixels. Defaults come from the model's label statistics.

    Attributes:
        min_size: The minimum area of a polygon or a hole, or length of an isolated line.
        min_confidence: The minimum confidence of a polygon, or of a short isolated line.
        max_gap: The maximum length of a gap in a line to close.
        max_neck: Polygons are split where they are narrower than `max_neck`.
        simplify: The maximum distance of an outline or a line from the mask.
        keep_frame: Keep the lines that are detected as the sheet's neatline or scale bar.
    """

    min_size: float | None
    min_confidence: float | None
    max_gap: float | None
    max_neck: float | None
    simplify: float | None
    keep_frame: bool


class Postprocessing(Struct, frozen=True, kw_only=True):
    """Validated `PostprocessingKeywords`."""

    min_size: float | None = None
    min_confidence: float | None = None
    max_gap: float | None = None
    max_neck: float | None = None
    simplify: float | None = None
    keep_frame: bool = False

    def __post_init__(self) -> None:
        for keyword, max_value in _LIMITS.items():
            if (value := getattr(self, keyword)) is not None and not 0 <= value <= max_value:
                option = keyword.replace("_", "-")
                raise InputError(f"--{option} must be 0 to {max_value:,.0f}; got {value}.")


class SheetKeywords(PostprocessingKeywords, total=False):
    """The keywords of `infer`, `watch` and `Segmenter.segment`, with `PostprocessingKeywords`.

    Attributes:
        vectors: "lines", "polygons" or a list of both, to write in addition to the mask; or
            "auto", for the geometry type of each feature's labels.
        vector_format: "gpkg" (the default), or "geojson", which is in WGS 84.
        probabilities: Also write the probabilities.
        previews: If False, omit the preview and the report's images.
        area: The area of interest, as a polygon file or a mask.
        area_layer: The layer to read, if `area` has more than one layer.
        own_frame: `area` is a sheet index, and each sheet uses only its own polygon.
        crs: The coordinate system, such as "EPSG:21781", of sheets that specify none.
        transformation: "order1", "order2", "order3" or "spline", to fit to control points. The
            default is the highest order that the points support.
        ppi: The scan resolution. Overrides the files' metadata.
        scale: The factor to resample the sheets by. Overrides any ppi.
        match_ground: Match the model's metres per pixel, not its ppi.
        white_level: The sample value of white, for files with an ambiguous value range.
        overlap: The overlap of adjacent tiles in pixels. The default comes from the model.
        overwrite: Replace results even if they have been edited.
        keep_earlier: Treat a file with new content as a new sheet, and keep the previous
            sheet's results. Always True in `watch`.
    """

    vectors: str | Sequence[str] | None
    vector_format: str
    probabilities: bool
    previews: bool
    area: StrPath | None
    area_layer: str | None
    own_frame: bool
    crs: str | None
    transformation: str | None
    ppi: float | None
    scale: float | None
    match_ground: bool
    white_level: float | None
    overlap: int | None
    overwrite: bool
    keep_earlier: bool


class InferenceSettings(Struct, frozen=True):
    """The options that affect a mask, as stored in its record."""

    overlap: int
    ppi: float | None
    scale: float | None
    match_ground: bool
    white_level: float | None
    area_sha256: str | None
    crs: str | None = None
    transformation: str | None = None


@dataclass(frozen=True, kw_only=True)
class SheetOptions:
    """Validated `SheetKeywords`. Not a `Struct`, whose pickle would drop the cached area hash."""

    min_size: float | None = None
    min_confidence: float | None = None
    max_gap: float | None = None
    max_neck: float | None = None
    simplify: float | None = None
    keep_frame: bool = False
    vectors: str | Sequence[str] | None = None
    vector_format: str = "gpkg"
    probabilities: bool = False
    previews: bool = True
    area: StrPath | None = None
    area_layer: str | None = None
    own_frame: bool = False
    crs: str | None = None
    transformation: str | None = None
    ppi: float | None = None
    scale: float | None = None
    match_ground: bool = False
    white_level: float | None = None
    overlap: int | None = None
    overwrite: bool = False
    keep_earlier: bool = False

    def __post_init__(self) -> None:
        _ = self.postprocessing  # `Postprocessing.__post_init__` validates the values.
        for keyword in ("ppi", "scale", "white_level"):
            if (value := getattr(self, keyword)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{keyword.replace('_', '-')} must be above 0; got {value}.")
        if sum([self.ppi is not None, self.scale is not None, self.match_ground]) > 1:
            raise InputError("--ppi, --scale and --match-ground each set the scale; pass only one.")
        if self.transformation is not None:
            _validate_choice("--transformation", self.transformation, TRANSFORMATIONS)
        if self.crs is not None:
            _validate_crs(self.crs)
        is_vector_area = self.area and Path(self.area).suffix.lower() in VECTOR_FILE_SUFFIXES
        if not is_vector_area and (self.area_layer or self.own_frame):
            detail = "--area-layer and --own-frame require a polygon file as --area"
            raise InputError(f"{detail}; got {self.area or 'no --area'}.")
        for value in self._vector_values:
            _validate_choice("--vectors", value, ("auto", *GeometryType))
        _validate_choice("--vector-format", self.vector_format, VECTOR_FORMATS)

    @property
    def postprocessing(self) -> Postprocessing:
        field_names = Postprocessing.__struct_fields__
        return Postprocessing(**{keyword: getattr(self, keyword) for keyword in field_names})

    @property
    def _vector_values(self) -> Sequence[str]:
        return [self.vectors] if isinstance(self.vectors, str) else self.vectors or ()

    @property
    def geometry_types(self) -> list[GeometryType]:
        """The distinct values of `vectors`, except "auto", which `resolve_vectors` replaces."""
        values = dict.fromkeys(self._vector_values)
        return [GeometryType(value) for value in values if value != "auto"]

    def resolve_vectors(self, feature: str, geometry_stats: GeometryStats | None) -> Self:
        """Return a copy in which "auto" in `vectors` is the geometry type of `feature`."""
        if "auto" not in self._vector_values:
            return self
        values = self._vector_values
        label_type = geometry_stats.geometry_type if geometry_stats else None
        vectors = [resolve_geometry_type(value, feature, label_type) for value in values]
        return replace(self, vectors=vectors)

    def resolve_overlap(self, model: Model) -> int:
        overlap = model.tiles.overlap if self.overlap is None else self.overlap
        if not 0 <= overlap <= (max_overlap := model.tiles.largest // 2):
            raise InputError(f"--overlap must be 0 to {max_overlap} pixels; got {overlap}.")
        return overlap

    def validate_for_model(self, model: Model) -> None:
        self.build_settings(model)
        for feature in model.features:
            self.resolve_vectors(feature, model.get_geometry_stats(feature))

    def build_settings(self, model: Model) -> InferenceSettings:
        return InferenceSettings(
            overlap=self.resolve_overlap(model),
            ppi=self.ppi,
            scale=self.scale,
            match_ground=self.match_ground,
            white_level=self.white_level,
            area_sha256=self._area_sha256,
            crs=self.crs,
            transformation=self.transformation,
        )

    @cached_property
    def _area_sha256(self) -> str | None:
        if self.area is None:
            return None
        path = Path(self.area)
        # Sidecars hold a shapefile's CRS and attributes, and a GeoPackage's latest edits.
        suffixes = (".prj", ".dbf") if path.suffix.lower() == ".shp" else ()
        sidecars = [*map(path.with_suffix, suffixes), path.with_name(f"{path.name}-wal")]
        try:
            sha256 = hash_file(path)
            existing_sidecars = filter(Path.is_file, sidecars)
            sidecar_hashes = [hash_file(file) for file in existing_sidecars if file.stat().st_size]
        except OSError as error:
            detail = f"cannot open this --area file ({describe_cause(error)}); check the path."
            raise InputError(detail, path=self.area) from error
        if sidecar_hashes or self.area_layer or self.own_frame:
            return hash_json([sha256, sidecar_hashes, self.area_layer, self.own_frame])
        return sha256


def resolve_geometry_type(
    vectors_value: str, feature: str, default_type: GeometryType | None
) -> GeometryType:
    """Convert a value of --vectors to a geometry type. "auto" selects `default_type`."""
    if vectors_value != "auto":
        return GeometryType(vectors_value)
    if default_type is None:
        hint = "pass --vectors lines or --vectors polygons"
        raise InputError(f"The geometry type of {feature} is not recorded; {hint}.")
    return default_type


def _validate_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")


def _validate_crs(crs: str) -> None:
    import pyproj

    try:
        pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError as error:
        raise InputError(f"--crs {crs} is not a known CRS; use a code like EPSG:21781.") from error
