"""Reads and writes JSON files that have a format version."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from mapsam_runtime.errors import SheetError
from mapsam_runtime.files import read_file

type Migration = Callable[[dict[str, Any]], None]  # Converts content to the next version in place.


class CorruptFileError(SheetError):
    """A stored file is truncated, or has a missing or invalid key."""


def read_versioned_json[T](
    path: Path, struct_type: type[T], migrations: list[Migration], hint: str = "rerun `infer`"
) -> T:
    """The current format version is `len(migrations) + 1`. `hint` ends the error message."""
    json_bytes = read_file(path)
    try:
        content = json.loads(json_bytes)  # msgspec rejects paths that are invalid Unicode.
        version = content["format_version"]
        if version > len(migrations) + 1:
            detail = f"format_version {version} requires a newer mapsam-edge"
            raise SheetError(f"{detail}; upgrade, or choose another directory.", path=path)
        for migration in migrations[version - 1 :]:
            migration(content)
        return msgspec.convert(content, struct_type, str_keys=True)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else error
        raise CorruptFileError(f"this file is corrupt ({reason}); {hint}.", path=path) from error


def write_versioned_json(path: Path, format_name: str, value: object, version: int) -> None:
    header = {"format": f"mapsam-edge {format_name}", "format_version": version}
    # One line per top-level key: full indentation would take as long as segmenting a tile.
    fields = (header | msgspec.to_builtins(value)).items()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(content)}" for key, content in fields)
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
