"""Synthetic maps of double-line roads among hachures, for check tiles and the examples."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from mapsam_runtime.arrays import Array, Mask, Pixels

BACKGROUND_COLOUR, LINE_COLOUR = (226, 218, 198), (48, 42, 38)
ROAD_WIDTH = 11
CHECK_ROAD_COUNTS = 2, 1, 0  # Per synthetic check tile; each is also that tile's seed.
_OVERSAMPLING = 3


def draw_map(height: int, width: int, road_count: int = 1, seed: int = 0) -> tuple[Pixels, Mask]:
    """Returns the RGB image and the mask of its roads."""
    rng = np.random.default_rng(seed)
    canvas_size = width * _OVERSAMPLING, height * _OVERSAMPLING
    image = Image.new("RGB", canvas_size, BACKGROUND_COLOUR)
    label_image = Image.new("L", canvas_size)
    image_canvas = ImageDraw.Draw(image)
    _draw_hachures(image_canvas, height, width, rng)
    roads = [_generate_road(height, width, index, road_count, rng) for index in range(road_count)]
    for canvas, colour, line_width in (
        (image_canvas, LINE_COLOUR, ROAD_WIDTH),
        (image_canvas, BACKGROUND_COLOUR, ROAD_WIDTH - 5),
        (ImageDraw.Draw(label_image), 255, ROAD_WIDTH),
    ):
        for road in roads:
            canvas.line(_to_canvas_points(road), colour, line_width * _OVERSAMPLING, joint="curve")
    noise = rng.normal(0, 3, (height, width, 1))
    pixels = (np.asarray(image.reduce(_OVERSAMPLING)) + noise).clip(0, 255).astype(np.uint8)
    return pixels, np.asarray(label_image.reduce(_OVERSAMPLING)) > 127


def draw_check_tiles(tile_size: int) -> Pixels:
    """Returns two tiles with roads, one with only hachures, and one blank tile."""
    tiles = [draw_map(tile_size, tile_size, n, seed=n)[0] for n in CHECK_ROAD_COUNTS]
    return np.stack([*tiles, np.full((tile_size, tile_size, 3), BACKGROUND_COLOUR, np.uint8)])


def _to_canvas_points(points: Array) -> list[float]:
    return list((points * _OVERSAMPLING).ravel().tolist())


def _generate_road(height: int, width: int, index: int, road_count: int, rng: Generator) -> Array:
    """Returns the (x, y) vertices of a curve from edge to edge; vertical if `index` is odd."""
    length, cross_length = (height, width) if index % 2 else (width, height)
    distances = np.arange(-12, length + 24, 12)
    centre = cross_length * (index // 2 + rng.uniform(0.3, 0.7)) / ((road_count + 1) // 2)
    offsets = centre + rng.uniform(-0.2, 0.2) * (distances - length / 2)
    for wavelength in (700, 260):
        offsets += wavelength / 22 * np.sin(2 * np.pi * (distances / wavelength + rng.random()))
    return np.column_stack([offsets, distances] if index % 2 else [distances, offsets])


def _draw_hachures(canvas: ImageDraw.ImageDraw, height: int, width: int, rng: Generator) -> None:
    """Draws concentric rings of radial strokes around random centres."""
    for _ in range(max(1, height * width // 30_000)):
        centre = rng.uniform(0, [width, height])
        for radius in range(10, int(rng.uniform(40, 95)), 11):
            for angle in np.linspace(0, 2 * np.pi, int(1.5 * radius), endpoint=False):
                direction = np.array([np.cos(angle), np.sin(angle)])
                radii = (radius + np.array([[0], [8]])) * (1 + 0.15 * np.sin(3 * angle + centre[0]))
                stroke_points = _to_canvas_points(centre + direction * radii)
                canvas.line(stroke_points, LINE_COLOUR, int(rng.integers(2, 5)))
