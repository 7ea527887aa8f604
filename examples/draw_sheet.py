"""Writes a synthetic sheet with double-line roads and hachures, for `make demo`."""

import sys
from pathlib import Path

from PIL import Image

from mapsam_export.synthetic_map import draw_map

output_path = Path(sys.argv[1])
output_path.parent.mkdir(parents=True, exist_ok=True)
Image.fromarray(draw_map(608, 1376, road_count=3, seed=1)[0]).save(output_path)
