"""The per-user cache of backend check results and engines. A bundle may be read-only."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from mapsam_runtime.errors import InputError
from mapsam_runtime.files import atomic_write, hash_json, read_file

_CHECKSUM_BYTES = 32


def get_cache_directory(*key: str) -> Path:
    root = os.environ.get("MAPSAM_EDGE_CACHE") or user_cache_path("mapsam-edge", appauthor=False)
    return Path(root) / hash_json(key)[:24]


def read_cache(path: Path) -> bytes | None:
    """Return None if the entry at `path` is missing or corrupt, so the caller recomputes it."""
    try:
        entry = read_file(path)
    except OSError:
        return None
    content, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write_cache(path: Path, content: bytes | memoryview) -> None:
    """Write `content` and its checksum. Write errors are ignored: they only cause a cache miss."""
    with suppress(InputError), atomic_write(path) as temp_path, temp_path.open("wb") as file:
        file.write(content)
        file.write(hashlib.sha256(content).digest())
