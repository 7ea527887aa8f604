"""One image on a IIIF server as a source of one sheet, fetched tile by tile."""

import io
import re
import time
import zlib
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from mapsam_runtime.arrays import Pixels
from mapsam_runtime.errors import AccessError, SheetError, describe_cause
from mapsam_runtime.files import hash_json
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.georef.iiif_annotations import GeoreferencedMap
from mapsam_runtime.sheets.colour import convert_image_to_srgb
from mapsam_runtime.sheets.iiif import http_client
from mapsam_runtime.sheets.iiif.http_client import MAX_CONNECTIONS, Link, fetch_bytes, fetch_json
from mapsam_runtime.sheets.iiif.service import ImageService, Tile
from mapsam_runtime.sheets.source import FileSignature, ReadOptions, Sheet, Source, Strip, Window

_MAX_TILE_BYTES = 200_000_000
_PREFETCH_PIXELS = 32_000_000  # So that inference does not wait for downloads
_MIN_NAME_LENGTH = 8  # A shorter identifier, such as "f1", is prefixed with the previous segment.


class IiifImage(Source):
    """With `annotation`, the sheet is the annotated map. `info` is a pre-fetched info.json."""

    def __init__(
        self, link: Link, annotation: GeoreferencedMap | None = None, info: Any = None
    ) -> None:
        url, _, fragment = link.url.partition("#")
        self.link = Link(url.removesuffix("/info.json").rstrip("/"), link.public_only)
        self.annotation, self._info = annotation, info
        map_key = annotation.map_key if annotation else fragment
        self.uri = self.link.url + (f"#{map_key}" if map_key else "")
        self.name = _derive_name(self.link.url) + (f"-map-{map_key}" if map_key else "")

    @cached_property
    def service(self) -> ImageService:
        info, url = self._info, self.link.url
        if info is None:
            info, final_link = fetch_json(Link(f"{url}/info.json", self.link.public_only))
            self.link = Link(url, final_link.public_only)
        try:
            return ImageService.from_info(info, url)
        except ValueError as error:
            message = f"the image service cannot be used, as {error}; notify the publisher."
            raise SheetError(message, path=self.uri) from error

    @property
    def signature(self) -> FileSignature:
        """Servers send no reliable date, so only the size and the annotation are compared."""
        annotation = self.annotation
        sidecars = {"annotation": zlib.crc32(annotation.sha256.encode())} if annotation else {}
        return FileSignature(self.service.width * self.service.height, 0, sidecars)

    @property
    def sha256(self) -> str:
        return hash_json([self.uri, self.service.width, self.service.height])

    @property
    def page_count(self) -> int:
        return 1

    def open_page(self, page_number: int, read_options: ReadOptions) -> "IiifSheet":
        return IiifSheet(self, read_options)

    def is_unmodified(self) -> bool:
        return True


class IiifSheet(Sheet):
    source: IiifImage

    def __init__(self, source: IiifImage, read_options: ReadOptions) -> None:
        self.source, self.page, self._service = source, 1, source.service
        self.height, self.width = self._service.height, self._service.width
        self.validate_size()
        with configure_gdal():
            if annotation := source.annotation:
                self.georeferencing, self.outline = annotation.fit_to_image(self.shape, str(self))
            self.apply_read_options(read_options)

    def read_windows(
        self, windows: Sequence[Window], downsample_factor: int = 1
    ) -> Generator[Strip]:
        tile_factor = self._service.select_scale_factor(downsample_factor)
        tile_lists = [self._service.list_tiles(window, tile_factor) for window in windows]
        return self._stream_windows(windows, tile_lists, tile_factor, downsample_factor)

    def read_strips(self, scale: float = 1.0) -> Generator[Strip]:
        tile_factor = self._service.select_scale_factor(1.02 / scale)
        windows = self.get_strip_windows()
        tile_lists = [self._service.list_tiles(window, tile_factor) for window in windows]
        if self.outline is not None:  # Tiles outside the outline are not needed.
            import shapely

            hull = shapely.Polygon(self.outline).convex_hull.buffer(64)

            def intersects_hull(tile: Tile) -> bool:
                top, left, height, width = tile.region
                return bool(hull.intersects(shapely.box(left, top, left + width, top + height)))

            tile_lists = [list(filter(intersects_hull, tiles)) for tiles in tile_lists]
        return self._stream_windows(windows, tile_lists, tile_factor, 1)

    def _stream_windows(
        self,
        windows: Sequence[Window],
        tile_lists: list[list[Tile]],
        tile_factor: int,
        output_factor: int,
    ) -> Generator[Strip]:
        """Tiles are downsampled by `tile_factor`, and the output by `output_factor`.

        Each tile is prefetched once, and kept in memory until the last window that uses it.
        """
        last_use_index = {tile: index for index, tiles in enumerate(tile_lists) for tile in tiles}
        pending_tiles = deque(last_use_index)
        futures: dict[Tile, Future[Image.Image]] = {}
        tile_height, tile_width = self._service.tile_shapes[tile_factor]
        prefetch_count = max(MAX_CONNECTIONS, _PREFETCH_PIXELS // (tile_height * tile_width))
        executor = ThreadPoolExecutor(MAX_CONNECTIONS)
        try:
            for index, (window, tiles) in enumerate(zip(windows, tile_lists, strict=True)):
                while pending_tiles and (len(futures) < prefetch_count or tiles - futures.keys()):
                    tile = pending_tiles.popleft()
                    futures[tile] = executor.submit(self._fetch_tile, tile)
                images = {tile: futures[tile].result() for tile in tiles}
                for tile in tiles:
                    if last_use_index[tile] == index:
                        del futures[tile]
                yield Strip(_stitch_tiles(images, window, tile_factor, output_factor), None)
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def _fetch_tile(self, tile: Tile) -> Image.Image:
        for attempt_index in range(http_client.MAX_ATTEMPTS):
            try:
                return _decode_tile(self._download_tile(tile), tile)
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                reason = describe_cause(error)
                time.sleep(http_client.INITIAL_BACKOFF_SECONDS * attempt_index)
            except SheetError as error:
                raise type(error)(f"cannot fetch the tile {error}", path=self) from error
        message = f"the tile at {tile.region.left}, {tile.region.top} cannot be decoded"
        raise AccessError(f"{message} ({reason}); run the command again.", path=self)

    def _download_tile(self, tile: Tile) -> bytes:
        links = [Link(url, self.source.link.public_only) for url in self._service.build_urls(tile)]
        for link in links[:-1]:
            with suppress(http_client.NotFoundError):
                return fetch_bytes(link, _MAX_TILE_BYTES, "image/*")[0]
        return fetch_bytes(links[-1], _MAX_TILE_BYTES, "image/*")[0]


def _decode_tile(content: bytes, tile: Tile) -> Image.Image:
    height, width = tile.region.get_downsampled_shape(tile.scale_factor)
    with configure_gdal():
        image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "WEBP"))
        # Servers round a scaled width up or down, and derive the height from the rounded width.
        height_tolerance = 1 + (height / width if tile.scale_factor > 1 else 0)
        if abs(image.width - width) > 1 or abs(image.height - height) > height_tolerance:
            raise ValueError(f"got {image.width} x {image.height} px, not {width} x {height}")
        srgb_image = convert_image_to_srgb(image)
    return srgb_image if srgb_image.size == (width, height) else srgb_image.resize((width, height))


def _stitch_tiles(
    images: dict[Tile, Image.Image], window: Window, tile_factor: int, output_factor: int
) -> Pixels:
    top, y_offset = divmod(window.top, tile_factor)
    left, x_offset = divmod(window.left, tile_factor)
    extent = Window(top, left, y_offset + window.height, x_offset + window.width)
    canvas = Image.new("RGB", extent.get_downsampled_shape(tile_factor)[::-1], "white")
    for (region, _), image in images.items():
        canvas.paste(image, (region.left // tile_factor - left, region.top // tile_factor - top))
    output_size = window.get_downsampled_shape(output_factor)[::-1]
    if canvas.size != output_size:
        x, y = window.left / tile_factor - left, window.top / tile_factor - top
        bounds = x, y, x + window.width / tile_factor, y + window.height / tile_factor
        canvas = canvas.resize(output_size, Image.Resampling.BICUBIC, bounds)
    return np.array(canvas)


def _derive_name(url: str) -> str:
    segments = list(filter(None, re.split(r"[/=]", unquote(url.partition("://")[2]))))
    is_long_name = segments and len(segments[-1]) >= _MIN_NAME_LENGTH
    return sanitise_file_name(segments[-1] if is_long_name else "-".join(segments[-2:]))


def sanitise_file_name(text: str) -> str:
    """Convert untrusted `text` to a file or directory name that is valid on every platform."""
    file_name = re.sub(r"[^\w .,()-]+", "-", text)[:80].strip(" .-") or "image"
    is_reserved_name = re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", file_name, re.IGNORECASE)
    return f"_{file_name}" if is_reserved_name else file_name
