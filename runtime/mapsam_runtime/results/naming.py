"""Result file names: `<sheet>[~<tag>][.page<N>].<feature>.<suffix>`."""

import os
import re
from dataclasses import dataclass
from typing import Self

from mapsam_runtime.files import hash_json
from mapsam_runtime.results.outputs import ALL_OUTPUTS, ALL_SUFFIXES, RECORD_SUFFIX
from mapsam_runtime.sheets.source import MAX_PAGES

_MAX_NAME_BYTES = 255  # The limit of most file systems
_KEY_BYTES = 80  # The number of leading bytes that truncation always preserves
_RECORD_NAME = re.compile(
    rf"(?P<stem>.+?)(\.page(?P<page>\d+))?\.(?P<feature>[^.]+)\.{re.escape(RECORD_SUFFIX)}",
    re.DOTALL,
)
_OUTPUT_NAME = re.compile(
    rf".\..+\.({'|'.join(re.escape(output.suffix) for output in ALL_OUTPUTS)})\Z", re.DOTALL
)


@dataclass(frozen=True, order=True)
class OutputLocation:
    """The location of one sheet's results."""

    subdirectory: str  # Relative to the output directory, with forward slashes
    stem: str


@dataclass(frozen=True, order=True)
class ResultName:
    """Identifies the results of one page of a sheet, for one feature."""

    location: OutputLocation
    feature: str
    page: int = 1

    @classmethod
    def from_record_file_name(cls, subdirectory: str, file_name: str) -> Self | None:
        if (match := _RECORD_NAME.fullmatch(file_name)) is None:
            return None
        location = OutputLocation(subdirectory, match["stem"])
        return cls(location, match["feature"], int(match["page"] or 1))

    @property
    def page_stem(self) -> str:
        return self.location.stem + (f".page{self.page}" if self.page > 1 else "")

    @property
    def prefix(self) -> str:
        return f"{self.page_stem}.{self.feature}"


def is_output_name(file_name: str) -> bool:
    return _OUTPUT_NAME.search(file_name) is not None


def to_valid_utf8(file_name: str) -> str:
    """Decode surrogate escapes as Latin-1. A GIS cannot open a name that is not valid UTF-8."""
    return re.sub("[\udc80-\udcff]", lambda match: chr(ord(match[0]) - 0xDC00), file_name)


def make_stem(sheet_name: str, feature: str, discriminator: object = None) -> str:
    """Return `sheet_name`, truncated if necessary, with a tag hashed from `discriminator`."""
    utf8_name = to_valid_utf8(sheet_name)
    tag = "" if discriminator is None else f"~{hash_json(discriminator)[:8]}"
    longest_suffix = f".page{MAX_PAGES}.{feature}.{max(ALL_SUFFIXES, key=len)}"
    max_bytes = _MAX_NAME_BYTES - len(longest_suffix.encode())
    if len((utf8_name + tag).encode()) <= max_bytes:
        return utf8_name + tag
    tag = f"~{hash_json([utf8_name, discriminator])[:8]}"
    leading_bytes = utf8_name.encode()[: max(max_bytes - len(tag), _KEY_BYTES)]
    return leading_bytes.decode(errors="ignore") + tag


def make_name_key(stem: str) -> str:
    """Return a key that is equal for a sheet name and every stem that `make_stem` derives."""
    untagged_stem = re.sub(r"(~[0-9a-f]{8})+\Z", "", to_valid_utf8(stem))
    return os.path.normcase(untagged_stem.encode()[:_KEY_BYTES].decode(errors="ignore"))
