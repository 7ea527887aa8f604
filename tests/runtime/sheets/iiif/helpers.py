"""The image that the test servers publish."""

import json

from mapsam_runtime.errors import AccessError
from tests.helpers import draw_sheet

PIXELS = draw_sheet(603, 777)[0]
IMAGE_SIZE = (777, 603)
CORNERS = [(0, 0), (777, 0), IMAGE_SIZE, (0, 603)]


class BlockedRequestError(AccessError):
    """A test requested a URL that is not on loopback."""


def write_document(path, document):
    path.write_text(json.dumps(document))
    return path
