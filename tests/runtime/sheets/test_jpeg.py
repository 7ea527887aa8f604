"""`is_benign_warning` matches the text of libjpeg and GDAL. These tests detect text changes."""

import io

import numpy as np
import pytest
from PIL import Image

from mapsam_runtime.sheets.file_source import CorruptImageError
from tests.helpers import read_pixels
from tests.runtime.sheets.helpers import PIXELS, compute_mean_error

START_OF_SCAN, RESTART_3, END_OF_IMAGE = b"\xff\xda", b"\xff\xd3", b"\xff\xd9"
# Colour transform 7 is undefined.
ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x07"


@pytest.fixture(scope="module")
def jpeg_content():
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, "JPEG", restart_marker_rows=1)
    return buffer.getvalue()


def insert_padding(content, marker, padding=bytes(40)):
    return content.replace(marker, padding + marker, 1)


BENIGN_DEFECTS = {
    "padding before the scan": lambda content: insert_padding(content, START_OF_SCAN),
    "padding before a restart": lambda content: insert_padding(content, RESTART_3),
    "padding before the end": lambda content: insert_padding(content, END_OF_IMAGE),
    "unknown JFIF revision": lambda content: content.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "invalid SOS parameters": lambda content: content.replace(
        b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1
    ),
    # libjpeg reads the Adobe segment only if there is no JFIF segment (bytes 2 to 20).
    "unknown Adobe transform": lambda content: content[:2] + ADOBE_SEGMENT + content[20:],
}


def test_baseline_jpeg_is_decoded(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", quality=100, subsampling=0)
    assert compute_mean_error(read_pixels(tmp_path / "a.jpg"), PIXELS) < 1


@pytest.mark.parametrize("defect", BENIGN_DEFECTS)
def test_benign_warning_is_ignored_unless_file_is_truncated(tmp_path, jpeg_content, defect):
    path, modified_content = tmp_path / "a.jpg", BENIGN_DEFECTS[defect](jpeg_content)
    assert modified_content != jpeg_content
    path.write_bytes(jpeg_content)
    expected = read_pixels(path)
    path.write_bytes(modified_content)
    np.testing.assert_array_equal(read_pixels(path), expected)
    path.write_bytes(modified_content[:-2000])
    with pytest.raises(CorruptImageError):
        read_pixels(path)


def test_trailing_data_is_accepted_only_if_uniform(tmp_path):
    """libjpeg reads up to the end-of-image marker only in a progressive JPEG."""
    Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg", progressive=True)
    content, expected = path.read_bytes(), read_pixels(path)
    path.write_bytes(insert_padding(content, END_OF_IMAGE))
    np.testing.assert_array_equal(read_pixels(path), expected)
    path.write_bytes(insert_padding(content, END_OF_IMAGE, bytes(range(100))))
    with pytest.raises(CorruptImageError):
        read_pixels(path)
