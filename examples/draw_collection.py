"""Writes four adjacent, georeferenced synthetic sheets for the tutorial.

python examples/draw_collection.py practice
"""

import sys
from pathlib import Path

import rasterio
from affine import Affine

from mapsam_export.synthetic_map import draw_map

SHEET_SIZE, METRES_PER_PIXEL = 700, 5

output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)
pixels, _ = draw_map(2 * SHEET_SIZE, 2 * SHEET_SIZE, road_count=8, seed=2)
mosaic_transform = Affine(METRES_PER_PIXEL, 0, 2_600_000, 0, -METRES_PER_PIXEL, 1_200_000)
profile = {"width": SHEET_SIZE, "height": SHEET_SIZE, "count": 3, "dtype": "uint8"}
for top, row_name in ((0, "north"), (SHEET_SIZE, "south")):
    for left, column_name in ((0, "west"), (SHEET_SIZE, "east")):
        path = output_directory / f"{row_name}-{column_name}.tif"
        transform = mosaic_transform @ Affine.translation(left, top)
        with rasterio.open(path, "w", crs="EPSG:2056", transform=transform, **profile) as sheet:
            sheet.write(pixels[top : top + SHEET_SIZE, left : left + SHEET_SIZE].transpose(2, 0, 1))
