"""Classifies libjpeg's warnings, which GDAL exposes only as text."""

import mmap
import re
from pathlib import Path

_BENIGN_PATTERN = (
    r"extraneous bytes before marker|unknown JFIF revision|Invalid SOS parameters|Unknown Adobe"
)
# GDAL replaces a header warning with this message, before decoding any pixel.
_HEADER_WARNING = "IReadBlock failed at X offset 0, Y offset 0"
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_MAX_UNUSED_BYTES = 8  # Some encoders write this many bytes after the entropy-coded data.


def is_benign_warning(warning: str, path: Path) -> bool:
    """libjpeg reports only its first warning, so also check for the end-of-image marker."""
    if not re.search(_BENIGN_PATTERN, warning) and not warning.endswith(_HEADER_WARNING):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end_offset = content.find(_END_OF_IMAGE, content.rfind(_START_OF_SCAN))
        if end_offset < 0:
            return False
        match = re.search(r"(\d+) extraneous bytes before marker 0xd9", warning)
        padding_size = int(match[1]) - _MAX_UNUSED_BYTES if match else 0
        # Padding repeats one byte. Any other trailing data means that decoding lost sync.
        return padding_size <= 0 or len(set(content[end_offset - padding_size : end_offset])) == 1
