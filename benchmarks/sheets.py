"""Benchmarks sheet decoding, tile blending and output writing, with a stub backend.

    python -m benchmarks.sheets DIRECTORY [MEGAPIXELS ...]

The sheets are written into DIRECTORY once (about 8 GB for the default sizes) and kept.
"""

import base64
import shutil
import sys
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.windows import Window

import mapsam_edge
from benchmarks.common import build_mosaic, measure_seconds, print_row, run_in_subprocess
from mapsam_export.synthetic_map import draw_map
from mapsam_runtime.model import TileSizes
from mapsam_runtime.tiling.grid import TileAxis
from tests.fakes.icc_profiles import to_rgb_space
from tests.helpers import export_fake_bundle

FORMATS = {
    "uncompressed.tif": None,
    "16-bit-prophoto.tif": None,
    "lzw-tiles.tif": {"driver": "GTiff", "compress": "lzw", "tiled": True, "predictor": 2},
    "one-deflate-strip.tif": {
        "driver": "GTiff",
        "compress": "deflate",
        "zlevel": 1,
        "blockysize": 10**6,
    },
    "baseline.jpg": {"driver": "JPEG"},
    "progressive.jpg": {"driver": "JPEG", "progressive": True},
    "sheet.png": {"driver": "PNG", "zlevel": 1},
    "lossy.jp2": {"driver": "JP2OpenJPEG", "quality": 5},
}
GEOREFERENCING = {"crs": "EPSG:2056", "transform": rasterio.Affine(2, 0, 2.6e6, 0, -2, 1.2e6)}


def write_repeated_strip(path, strip, size_px, **profile):
    profile |= {"dtype": strip.dtype, "bigtiff": "if_safer", **GEOREFERENCING}
    with rasterio.open(path, "w", "GTiff", size_px, size_px, strip.shape[2], **profile) as dataset:
        for top in range(0, size_px, len(strip)):
            rows = strip[: size_px - top]
            dataset.write(rows.transpose(2, 0, 1), window=Window(0, top, size_px, len(rows)))


def prepare_sheets(sheet_directory, size_px):
    if (sheet_directory / "ready").exists():
        return
    sheet_directory.mkdir(parents=True, exist_ok=True)
    strip = build_mosaic(1024, size_px, "paris-1925")
    source_path = sheet_directory / "uncompressed.tif"
    write_repeated_strip(source_path, strip, size_px)
    samples, profile = to_rgb_space(strip[:256], "prophoto")
    icc_options = {"photometric": "rgb", "source_icc_profile": base64.b64encode(profile).decode()}
    strip_uint16 = (samples * 65535).astype(np.uint16)
    write_repeated_strip(
        sheet_directory / "16-bit-prophoto.tif", strip_uint16, size_px, **icc_options
    )
    with rasterio.Env(GDAL_NUM_THREADS="ALL_CPUS", GDAL_ALLOW_LARGE_LIBJPEG_MEM_ALLOC="YES"):
        for filename, creation_options in FORMATS.items():
            if creation_options:
                rasterio.shutil.copy(source_path, sheet_directory / filename, **creation_options)
    (sheet_directory / "ready").touch()


def segment_sheet(bundle_path, sheet_path, output_directory):
    mapsam_edge.Segmenter(bundle_path).segment(sheet_path, output_directory)


def segment_without_network(bundle_path, sheet_path, output_directory):
    segmenter = mapsam_edge.Segmenter(bundle_path)
    predictions = np.repeat(draw_map(224, 224)[1][None].astype(np.float32), 128, 0)
    backend = segmenter.predictor.backend
    backend.run = lambda inputs, _: {"probabilities": predictions[: len(inputs["tiles"])]}
    backend.batch_pixels = len(predictions) * 224 * 224  # The batch size of a GPU
    warm_up_path = Path(output_directory).with_suffix(".png")
    Image.new("RGB", (8, 8)).save(warm_up_path)
    segmenter.segment(warm_up_path, output_directory)  # Loads the libraries.
    return measure_seconds(lambda: segmenter.segment(sheet_path, output_directory))


if __name__ == "__main__":
    work_directory = Path(sys.argv[1])
    bundle_path, output_directory = work_directory / "fake.mapsam", work_directory / "out"
    megapixel_counts = [float(argument) for argument in sys.argv[2:]] or [56.0, 560.0]
    sheet_sizes = {f"{count:g}": round((count * 1e6) ** 0.5) for count in megapixel_counts}
    for megapixels, size_px in sheet_sizes.items():
        prepare_sheets(work_directory / megapixels, size_px)
    if not bundle_path.exists():
        export_fake_bundle(bundle_path, tile=224)
    units = "s", "tiles/s", "MB"
    print_row(
        "Input", *(f"{megapixels} MP: {unit}" for megapixels in sheet_sizes for unit in units)
    )
    for filename in FORMATS:
        cells = []
        for megapixels, size_px in sheet_sizes.items():
            shutil.rmtree(output_directory, ignore_errors=True)
            paths = bundle_path, work_directory / megapixels / filename, output_directory
            duration, peak_mb = run_in_subprocess("sheets", "segment_without_network", *paths)
            axis = TileAxis(size_px, TileSizes.from_fixed_size(224), 32, False)
            cells += [duration, round(len(axis.spans) ** 2 / duration), peak_mb]
        print_row(filename, *cells)
