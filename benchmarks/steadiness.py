"""The IoU between masks of the same sheet after a small translation, or with other tile seams.

python -m benchmarks.steadiness roads.mapsam
"""

import sys

import numpy as np
from PIL import Image

import mapsam_edge
from benchmarks.common import build_mosaic, print_row
from mapsam_runtime.arrays import THRESHOLD_UINT8
from mapsam_runtime.tiling.pipeline import predict_image
from tests.helpers import DATA_DIRECTORY, compute_iou

PIXEL_SHIFTS = (0, 1), (1, 0), (2, 2), (3, 1), (1, 3)
MARGIN = 16

if __name__ == "__main__":
    predictor = mapsam_edge.Segmenter(sys.argv[1]).predictor

    def predict_mask(pixels, shift_y=0, shift_x=0, overlap=None):
        probabilities = predict_image(predictor, pixels[shift_y:, shift_x:], overlap=overlap)
        interior = probabilities[MARGIN - shift_y : -MARGIN, MARGIN - shift_x : -MARGIN]
        return interior.ravel() > THRESHOLD_UINT8

    paths = sorted((DATA_DIRECTORY / "dufour-roads/test").glob("*.jp*g"))
    sheets = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    reference_mask, *shifted_masks = (
        np.concatenate([predict_mask(sheet, *shift) for sheet in sheets])
        for shift in [(0, 0), *PIXEL_SHIFTS]
    )
    ious = [compute_iou(reference_mask, mask) for mask in shifted_masks]
    print_row("IoU after a shift of 1 to 3 px", float(np.mean(ious)))
    mosaic = build_mosaic(3000, 3000)
    overlap_iou = compute_iou(predict_mask(mosaic), predict_mask(mosaic, overlap=256))
    print_row("IoU with wide margins", float(overlap_iou))
