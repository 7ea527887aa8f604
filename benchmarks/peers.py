"""The competing tools. Requires `pip install geoai-py nncf`, preferably in a separate environment.

The U-Net has geoai's default architecture and random weights, which do not affect its speed.
"""

from functools import partial

import numpy as np
import openvino
import torch

from benchmarks.baseline import convert_to_images
from benchmarks.common import build_mosaic, measure_seconds
from benchmarks.sheets import GEOREFERENCING
from tests.helpers import write_raster

WINDOW_SIZE = 512  # geoai's default
GEOAI_SHEET_SIZE = 2048


def build_unet():
    from segmentation_models_pytorch import Unet

    return Unet("resnet34", encoder_weights=None, classes=2).eval()


def quantise_model(model, tile_size, **options):
    import nncf

    pixels = build_mosaic(tile_size, 8 * tile_size)
    images = [convert_to_images(tile[None], 512).numpy() for tile in np.hsplit(pixels, 8)]
    return nncf.quantize(model, nncf.Dataset(images), subset_size=len(images), **options)


def build_tile_runners(encoder_onnx_path, image):
    """Return, by name, an inference function and its area in tiles of 224 px."""
    import nncf

    graph = openvino.Core().read_model(encoder_onnx_path)
    encoder = quantise_model(graph, 224, model_type=nncf.ModelType.TRANSFORMER)
    unet = openvino.convert_model(build_unet(), example_input=image, input=list(image.shape))
    tiles_per_window = (WINDOW_SIZE / 224) ** 2
    models = {
        "SAM's encoder alone, NNCF INT8": (encoder, 1),
        "geoai's U-Net, OpenVINO defaults": (unet, tiles_per_window),
        "geoai's U-Net, NNCF INT8": (quantise_model(unet.clone(), WINDOW_SIZE), tiles_per_window),
    }
    return {
        runner_name: (partial(openvino.compile_model(model, "CPU"), image.numpy()), tile_count)
        for runner_name, (model, tile_count) in models.items()
    }


def time_geoai(work_directory):
    """Time geoai from file to mask with its defaults; return seconds per pixel."""
    from geoai.train import semantic_segmentation

    torch.save(build_unet().state_dict(), work_directory / "unet.pth")
    pixels = build_mosaic(GEOAI_SHEET_SIZE, GEOAI_SHEET_SIZE)
    sheet_path = write_raster(work_directory / "geoai.tif", pixels, **GEOREFERENCING)
    paths = map(str, (sheet_path, work_directory / "geoai-mask.tif", work_directory / "unet.pth"))
    return measure_seconds(lambda: semantic_segmentation(*paths, quiet=True)) / GEOAI_SHEET_SIZE**2
