"""Parses an image service's info.json, and builds the URLs of its tiles."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mapsam_runtime.sheets.source import Window, is_url

_DEFAULT_TILE_SIZE = 1024  # If info.json lists no tiles
_MAX_TILE_PIXELS = 150_000_000


class Tile(NamedTuple):
    region: Window  # At full resolution
    scale_factor: int  # IIIF's term for the downsample factor


@dataclass(frozen=True)
class ImageService:
    base_url: str
    api_version: int
    width: int
    height: int
    is_static: bool  # Compliance level 0: only pre-generated tiles exist.
    tile_shapes: dict[int, tuple[int, int]]  # (height, width) as served, by scale factor
    extension: str  # Of the tile URLs

    @classmethod
    def from_info(cls, info: Any, url: str) -> Self:
        """Raise `ValueError` if `info` does not describe an image."""
        try:
            width, height = int(info["width"]), int(info["height"])
            if min(width, height) < 1:
                raise ValueError(f"the image size is {width} x {height} px")
            profile = info.get("profile")
            profiles = profile if isinstance(profile, list) else [profile]
            properties: dict[str, Any] = {}
            for entry in (*profiles, info):
                properties |= entry if isinstance(entry, dict) else {}
            is_static = "level0" in str(profiles[0])
            tile_shapes = _parse_tile_shapes(properties, (height, width), is_static)
        except (KeyError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
            raise ValueError("width, height or tiles is missing or invalid in info.json") from error
        context = str(info.get("@context"))
        is_version_1 = "image-api/1" in context or "image/1" in context
        api_version = 3 if "image/3" in context else 1 if is_version_1 else 2
        identifier = str(info.get("id") or info.get("@id"))
        formats = properties.get("preferredFormats") or properties.get("formats") or ["jpg"]
        extension = str(formats[0]) if is_static and "jpg" not in formats else "jpg"
        base_url = (identifier if is_url(identifier) else url).rstrip("/")
        return cls(base_url, api_version, width, height, is_static, tile_shapes, extension)

    def select_scale_factor(self, max_factor: float) -> int:
        return max(factor for factor in self.tile_shapes if factor <= max(1, max_factor))

    def list_tiles(self, window: Window, scale_factor: int) -> list[Tile]:
        height, width = (length * scale_factor for length in self.tile_shapes[scale_factor])
        regions = (
            Window(top, left, min(height, self.height - top), min(width, self.width - left))
            for top in range(window.top // height * height, window.top + window.height, height)
            for left in range(window.left // width * width, window.left + window.width, width)
        )
        return [Tile(region, scale_factor) for region in regions]

    def build_urls(self, tile: Tile) -> list[str]:
        """Return the canonical URL and, at level 0, the variants that some tilers generate."""
        top, left, height, width = tile.region
        output_height, output_width = tile.region.get_downsampled_shape(tile.scale_factor)
        regions = [f"{left},{top},{width},{height}"]
        sizes = [f"{output_width},", f"{output_width},{output_height}"]
        if self.api_version == 3:
            sizes.reverse()
        if (height, width) == (self.height, self.width):
            regions.insert(0, "full")
        if tile.scale_factor == 1:
            full_size = "max" if self.api_version == 3 else "full"
            sizes.insert(0 if regions[0] == "full" else len(sizes), full_size)
        file_name = f"{'native' if self.api_version == 1 else 'default'}.{self.extension}"
        paths = [f"{region}/{size}/0/{file_name}" for region in regions for size in sizes]
        return [f"{self.base_url}/{path}" for path in (paths if self.is_static else paths[:1])]


def _parse_tile_shapes(
    properties: dict[str, Any], image_shape: tuple[int, int], is_static: bool
) -> dict[int, tuple[int, int]]:
    tile_entries = properties.get("tiles") or []
    if "tile_width" in properties:  # Image API 1
        v1_keys = {"width": "tile_width", "height": "tile_height"}
        v1_keys["scaleFactors"] = "scale_factors"
        tile_entries = [{key: properties.get(v1_key) for key, v1_key in v1_keys.items()}]
    shapes = {}
    for entry in tile_entries:
        width = int(entry["width"])
        for factor in entry.get("scaleFactors") or [1]:
            shapes[int(factor)] = int(entry.get("height") or width), width
    if is_static:
        shapes.setdefault(1, image_shape)
    else:  # The server scales any region, so unlisted scale factors are available too.
        default_shape = next(iter(shapes.values()), (_DEFAULT_TILE_SIZE, _DEFAULT_TILE_SIZE))
        shapes = {2**exponent: default_shape for exponent in range(6)} | shapes
        shapes = {factor: _clamp_tile_shape(shape, properties) for factor, shape in shapes.items()}
    if min(shapes) < 1 or any(min(shape) < 16 for shape in set(shapes.values()) - {image_shape}):
        raise ValueError("a tile size is below 16 px, or a scale factor is below 1")
    if math.prod(map(min, zip(shapes[1], image_shape, strict=True))) > _MAX_TILE_PIXELS:
        raise ValueError(f"no tile size is under {_MAX_TILE_PIXELS // 10**6} megapixels")
    return shapes


def _clamp_tile_shape(shape: tuple[int, int], properties: dict[str, Any]) -> tuple[int, int]:
    height, width = (min(length, 4 * _DEFAULT_TILE_SIZE) for length in shape)
    height = min(height, int(properties.get("maxHeight") or properties.get("maxWidth") or height))
    width = min(width, int(properties.get("maxWidth") or width))
    if height * width > (max_area := int(properties.get("maxArea") or height * width)):
        return min(height, math.isqrt(max_area)), min(width, math.isqrt(max_area))
    return height, width
