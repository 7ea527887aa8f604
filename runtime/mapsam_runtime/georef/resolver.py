"""Resolve a scan's georeferencing from its tags and sidecars, and warn of unused sidecars."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from rasterio.crs import CRS

from mapsam_runtime.arrays import Array
from mapsam_runtime.errors import SheetError, describe_cause
from mapsam_runtime.georef import sidecar_formats
from mapsam_runtime.georef.georeferencing import Georeferencing, get_image_corners
from mapsam_runtime.georef.iiif_annotations import parse_maps
from mapsam_runtime.georef.transforms import Shape, apply_affine

_MAX_CORNER_OFFSET = 1.0  # Pixels between two georeferencings that count as equivalent
_ALREADY_GEOREFERENCED = "the scan is already georeferenced"
_UNSUPPORTED_REASONS = {
    "map": "OziExplorer .map files are not supported",
    "erdas": ".aux files are not supported",
    "tab": "the MapInfo file is unreadable",
}


@dataclass
class GeoreferencingResult:
    georeferencing: Georeferencing
    outline: Array | None = None  # The map's boundary on the sheet, in pixels
    warnings: list[str] = field(default_factory=list)


def resolve_georeferencing(
    gdal_georeferencing: Georeferencing,
    shape: Shape,
    sidecars: dict[Path, str],
    suffixes_read_by_gdal: Collection[str],
) -> GeoreferencingResult:
    """`gdal_georeferencing` includes the sidecars with `suffixes_read_by_gdal`."""
    world_files = [path for path, sidecar_type in sidecars.items() if sidecar_type == "world"]
    if any(path.suffix.lower() in suffixes_read_by_gdal for path in world_files):
        # GDAL parses an invalid world file as zeros, so discard its transform.
        gdal_georeferencing = Georeferencing(gdal_georeferencing.crs)
    resolver = _Resolver(gdal_georeferencing, shape)
    # An ArcGIS adjustment applies to the previous transform; its .tfwx approximates the result.
    for path, sidecar_type in sorted(sidecars.items(), key=lambda item: _get_read_order(*item)):
        if sidecar_type == "world":
            resolver.apply_transform(path, sidecar_formats.read_world_file)
        elif sidecar_type == "aux":
            resolver.apply_adjustment(path, is_read_by_gdal=".xml" in suffixes_read_by_gdal)
    for path, sidecar_type in sidecars.items():
        is_read_by_gdal = path.suffix.lower() in suffixes_read_by_gdal
        if sidecar_type == "points" and resolver.georeferencing.is_georeferenced:
            resolver.warn_unused_file(path, _ALREADY_GEOREFERENCED)
        elif sidecar_type == "points":
            resolver.apply_transform(path, partial(sidecar_formats.read_qgis_points, shape=shape))
        elif sidecar_type == "json":
            resolver.apply_annotation(path)
        elif sidecar_type in _UNSUPPORTED_REASONS and not is_read_by_gdal:
            resolver.warn_unused_file(path, _UNSUPPORTED_REASONS[sidecar_type])
    for path, sidecar_type in sidecars.items():
        if sidecar_type == "prj":
            resolver.apply_crs(path)
    if not resolver.georeferencing.is_georeferenced:
        resolver.georeferencing = Georeferencing()
    return GeoreferencingResult(resolver.georeferencing, resolver.outline, resolver.warnings)


def _get_read_order(path: Path, sidecar_type: str) -> int:
    return 1 if sidecar_type == "aux" else 2 if path.suffix.lower().endswith("wx") else 0


@dataclass
class _Resolver:
    georeferencing: Georeferencing
    shape: Shape
    outline: Array | None = None
    warnings: list[str] = field(default_factory=list)

    def warn_unused_file(self, path: Path, reason: str) -> None:
        self.warnings.append(f"{path.name} was not used, as {reason}")

    def apply_transform(self, path: Path, reader: Callable[[Path], Georeferencing]) -> None:
        if (candidate := self._read_sidecar(path, reader)) is None:
            return
        if not self.georeferencing.is_georeferenced:
            self.georeferencing = replace(candidate, crs=candidate.crs or self.georeferencing.crs)
        elif not self._is_equivalent(candidate):
            self.warn_unused_file(path, f"{_ALREADY_GEOREFERENCED} with a different transform")

    def apply_adjustment(self, path: Path, is_read_by_gdal: bool) -> None:
        try:
            candidate = sidecar_formats.read_arcgis_adjustment(path, self.georeferencing)
        except ValueError as error:
            self.warn_unused_file(path, describe_cause(error))
            return
        if candidate:
            self.georeferencing = candidate
        elif not path.name.endswith(".aux.xml") and not is_read_by_gdal:
            self.warn_unused_file(path, "the name must end in .aux.xml, in lower case")

    def apply_annotation(self, path: Path) -> None:
        """Ignore JSON that is not a Georeference Annotation, as other programs write JSON too."""
        with path.open("rb") as file:
            if b'"georeferencing"' not in file.read(sidecar_formats.MAX_FILE_BYTES):
                return
        read_text = sidecar_formats.read_text
        maps = self._read_sidecar(path, lambda source: parse_maps(json.loads(read_text(source))))
        if maps and self.georeferencing.is_georeferenced:
            self.warn_unused_file(path, _ALREADY_GEOREFERENCED)
        elif maps:
            if len(maps) > 1:
                raise SheetError(
                    f"the annotation has {len(maps)} maps; pass this file to `infer` instead of "
                    "the scan, or delete all maps but one.",
                    path=path,
                )
            self.georeferencing, self.outline = maps[0].fit_to_image(self.shape, str(path))

    def apply_crs(self, path: Path) -> None:
        if not self.georeferencing.is_georeferenced:
            self.warn_unused_file(path, "the scan has no geotransform, such as a world file")
            return
        current_crs = self.georeferencing.crs
        crs = self._read_sidecar(path, sidecar_formats.read_prj, is_required=current_crs is None)
        if crs and current_crs is None:
            self.georeferencing = replace(self.georeferencing, crs=crs)
        elif crs and current_crs and not _is_same_crs(crs, current_crs):
            self.warn_unused_file(path, "the scan already has another coordinate system")

    def _read_sidecar[T](
        self, path: Path, reader: Callable[[Path], T], is_required: bool = False
    ) -> T | None:
        """An invalid sidecar is an error if `is_required` or the scan is not yet georeferenced."""
        try:
            return reader(path)
        except ValueError as error:
            reason = describe_cause(error)
            if is_required or not self.georeferencing.is_georeferenced:
                message = f"the sidecar cannot be read ({reason}); correct or remove the file."
                raise SheetError(message, path=path) from error
            self.warn_unused_file(path, reason)
            return None

    def _is_equivalent(self, candidate: Georeferencing) -> bool:
        corners = get_image_corners(self.shape)
        candidate_corners = candidate.to_pixels(apply_affine(self.georeferencing.affine, corners))
        return bool(np.abs(candidate_corners - corners).max() <= _MAX_CORNER_OFFSET)


def _is_same_crs(crs: CRS, other_crs: CRS) -> bool:
    """Compare EPSG codes too, as Esri WKT and EPSG WKT use different names for one CRS."""
    return bool(crs == other_crs or (crs.to_epsg() and crs.to_epsg() == other_crs.to_epsg()))
