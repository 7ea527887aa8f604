"""Split the Paris sheet into a training set (left half) and a test set (right half).

python -m benchmarks.split_paris DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import DATA_DIRECTORY

if __name__ == "__main__":
    sheet, label, map_area = (
        Image.open(DATA_DIRECTORY / "paris-1925" / file_name)
        for file_name in ("sheet.jpg", "blocks.png", "map-area.png")
    )
    # The collar becomes transparent, so training and evaluation exclude it.
    sheet.putalpha(Image.fromarray(np.asarray(map_area.convert("L")) > 0))
    for split, left in (("train", 0), ("test", sheet.width // 2)):
        for subdirectory, image in ((split, sheet), (f"annotation/{split}", label)):
            Path(sys.argv[1], subdirectory).mkdir(parents=True, exist_ok=True)
            crop = image.crop((left, 0, left + sheet.width // 2, sheet.height))
            crop.save(Path(sys.argv[1], subdirectory, "paris.png"), compress_level=1)
