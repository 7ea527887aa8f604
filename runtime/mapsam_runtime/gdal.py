"""Configuration of GDAL and the other decoders, and paths that GDAL can open."""

import glob
import logging
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import rasterio
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import NotGeoreferencedWarning

# Blocks are read once, so GDAL's default cache size, a fraction of all RAM, only wastes memory.
_BLOCK_CACHE_BYTES = 128 << 20
_GDAL_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # A directory may contain 40,000 sheets.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # Otherwise a truncated JPEG is padded with grey.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # Otherwise a small truncated PNG decodes to noise.
    "GDAL_ALLOW_LARGE_LIBJPEG_MEM_ALLOC": "YES",  # For progressive JPEG.
    "GDAL_TIFF_INTERNAL_MASK": "YES",
    "GTIFF_DIRECT_IO": "YES",  # Uncompressed rows bypass the block cache.
}
_WARNING_FILTERS = (  # Entries of `warnings.filters`
    ("ignore", None, NotGeoreferencedWarning, None, 0),
    ("ignore", re.compile("'crs' was not provided"), UserWarning, None, 0),
    ("ignore", None, Warning, re.compile(r"PIL\."), 0),  # Malformed Exif data is common.
)


class _ProcessSettings:
    """Reference-counted process-wide settings. The last exit restores the previous values."""

    def __init__(self) -> None:
        self._lock, self._reference_count, self._cleanup = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._apply_settings()
            self._reference_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._cleanup.close()

    def _apply_settings(self) -> None:
        filters, add_cleanup = cast(list[Any], warnings.filters), self._cleanup.callback
        for warning_filter in _WARNING_FILTERS:
            filters.insert(0, warning_filter)
            add_cleanup(_remove_filter, filters, warning_filter)
        null_handler = logging.NullHandler()
        for logger in map(logging.getLogger, ("rasterio", "tifffile", "pypdf")):
            logger.addHandler(null_handler)
            add_cleanup(logger.removeHandler, null_handler)
        if "JPEGMEM" not in os.environ:
            # A progressive JPEG is decoded in full, which GDAL limits to 500 MB. 0 is unlimited.
            os.environ["JPEGMEM"] = "0"
            add_cleanup(os.environ.pop, "JPEGMEM", None)
        if "GDAL_CACHEMAX" not in os.environ:
            add_cleanup(set_gdal_config, "GDAL_CACHEMAX", get_gdal_config("GDAL_CACHEMAX"))
            set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)


def _remove_filter(filters: list[Any], warning_filter: object) -> None:
    with suppress(ValueError):
        filters.remove(warning_filter)


_process_settings, _thread_state = _ProcessSettings(), threading.local()


@contextmanager
def configure_gdal(**extra_options: str) -> Iterator[None]:
    """Enter this context in every thread that calls GDAL or another decoder."""
    outer_options = getattr(_thread_state, "extra_options", None)
    if outer_options == extra_options:  # Entering `rasterio.Env` costs as much as a tile read.
        yield
        return
    options = _GDAL_OPTIONS | extra_options
    with _process_settings, rasterio.Env(session=rasterio.session.DummySession(), **options):
        _thread_state.extra_options = extra_options
        try:
            yield
        finally:
            _thread_state.extra_options = outer_options


@contextmanager
def make_gdal_path(path: Path, is_vector: bool = False) -> Iterator[Path]:
    """Yield `path` or, for a path that is not UTF-8, a temporary symlink with linked sidecars.

    With `is_vector`, also link a path that pyogrio would parse as a URI, except on Windows.
    """
    unsupported_characters = "[\udc80-\udcff!?;\n\t]" if is_vector else "[\udc80-\udcff]"
    if os.name == "nt" or not re.search(unsupported_characters, os.fspath(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as link_directory:
        for sibling in path.parent.glob(f"{glob.escape(path.stem)}*"):
            Path(link_directory, "sheet" + sibling.name.removeprefix(path.stem)).symlink_to(sibling)
        yield Path(link_directory, "sheet" + path.suffix)
