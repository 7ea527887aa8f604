import pytest

from tests.helpers import read_mask, write_raster
from tests.runtime.sheets.helpers import PIXELS


@pytest.fixture(scope="session")
def expected_mask(red_segmenter, tmp_path_factory):
    """The prediction for `PIXELS` in an 8-bit sRGB TIFF."""
    directory = tmp_path_factory.mktemp("reference")
    path = write_raster(directory / "reference.tif", PIXELS)
    return read_mask(red_segmenter.segment(path, directory).mask)
