"""Parses the files that name a mask's classes: classes.txt, and the CVAT and LabelMe formats."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mapsam_runtime.errors import SheetError, describe_cause
from mapsam_runtime.georef.sidecar_formats import read_text

BACKGROUND_NAMES = ("background", "_background_")
UNLABELLED_NAMES = ("void", "ignore", "ignored", "__ignore__", "unlabelled", "unlabeled")


@dataclass(frozen=True)
class ClassTable:
    path: Path
    name_by_index: dict[int, str] = field(default_factory=dict)
    name_by_colour: dict[tuple[int, int, int], str] = field(default_factory=dict)

    @property
    def class_names(self) -> set[str]:
        all_names = [*self.name_by_index.values(), *self.name_by_colour.values()]
        return set(filter(is_class_name, all_names))


def is_class_name(label_name: str) -> bool:
    return label_name.lower() not in BACKGROUND_NAMES + UNLABELLED_NAMES


def find_class_table(directories: list[Path]) -> ClassTable | None:
    """Return the first class table in `directories`."""
    for directory in directories:
        path_by_name = {path.name.lower(): path for path in directory.iterdir()}
        for file_name, parse_line in _LINE_PARSERS.items():
            if file_name in path_by_name:
                return _read_table(path_by_name[file_name], parse_line)
    return None


def _read_table(path: Path, parse_line: Callable[[ClassTable, str], None]) -> ClassTable:
    table = ClassTable(path)
    try:
        for line in read_text(path).splitlines():
            # "#" starts a comment, except in a hexadecimal colour.
            if line.strip() and not re.match(r"\s*#(?![0-9a-fA-F]{6}\b)", line):
                parse_line(table, " ".join(line.split()))
        if not table.name_by_index and not table.name_by_colour:
            raise ValueError("no class is defined")
    except ValueError as error:
        hint = "write one class per line, as '1 railway' or '#FF0000 railway'"
        message = f"the class table cannot be parsed ({describe_cause(error)}); {hint}."
        raise SheetError(message, path=path) from error
    return table


def _parse_native_line(table: ClassTable, line: str) -> None:
    match = re.fullmatch(r"(#[0-9a-fA-F]{6}|\d+)[\s,;:=]+(\S.*)", line)
    if match is None or "\ufffd" in line:
        raise ValueError(f"the line {line[:40]!r} is not an index or colour and a name in UTF-8")
    key, class_name = match.groups()
    if key.startswith("#"):
        red, green, blue = bytes.fromhex(key[1:])
        existing_name = table.name_by_colour.setdefault((red, green, blue), class_name)
    else:
        existing_name = table.name_by_index.setdefault(int(key), class_name)
    if existing_name != class_name:
        raise ValueError(f"{key} is both {existing_name!r} and {class_name!r}")
    if table.name_by_colour and table.name_by_index:
        raise ValueError("indices and colours are mixed")


def _parse_cvat_line(table: ClassTable, line: str) -> None:
    """The format is `name:red,green,blue:parts:actions`."""
    class_name, colour, _, _ = line.rsplit(":", 3)
    index = len(table.name_by_colour)
    red, green, blue = map(int, colour.split(",")) if colour else _compute_voc_colour(index)
    table.name_by_colour[red, green, blue] = class_name


def _compute_voc_colour(index: int) -> list[int]:
    """Pascal VOC interleaves the bits of `index` over R, G and B, most significant bit first."""
    return [
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8))
        for channel in range(3)
    ]


def _parse_labelme_line(table: ClassTable, line: str) -> None:
    table.name_by_index[len(table.name_by_index)] = line


_LINE_PARSERS = {
    "classes.txt": _parse_native_line,
    "labelmap.txt": _parse_cvat_line,
    "class_names.txt": _parse_labelme_line,
}
