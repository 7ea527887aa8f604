"""Compares inference on a PDF and over IIIF with inference on the same sheet as an image file.

python -m benchmarks.sources student.mapsam
"""

import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import rasterio.shutil
from PIL import Image

import mapsam_edge
from benchmarks.common import build_mosaic, measure_seconds, print_row, run_in_subprocess
from benchmarks.sheets import write_repeated_strip
from tests.fakes.iiif_servers import FakeIiifServer, run_iipimage
from tests.helpers import compute_iou, read_mask, write_raster

PDF_SIDE_LENGTH = 14_142  # 200 megapixels
LATENCY_SECONDS = 0.05


def time_segmentation(bundle_path, sheet_path, output_directory):
    segmenter = mapsam_edge.Segmenter(bundle_path)
    return measure_seconds(lambda: segmenter.segment(sheet_path, output_directory))


def benchmark_iiif(bundle_path, work_directory, scale):
    """A `scale` of 0.5 simulates a scan at twice the model's resolution."""
    width, height = 6000, 4000
    mosaic = Image.fromarray(build_mosaic(round(height * scale), round(width * scale)))
    pixels, segmenter = (
        np.asarray(mosaic.resize((width, height))),
        mapsam_edge.Segmenter(bundle_path),
    )
    tiles = [{"width": 512, "scaleFactors": [1, 2, 4]}]
    uris = {"File": write_raster(work_directory / "file.tif", pixels)}
    with run_iipimage(work_directory, pixels) as url, FakeIiifServer(pixels, tiles=tiles) as server:
        uris |= {"IIPImage": url, "50 ms latency": server.service_url}
        # A remote server would not use this machine's CPU, so cache the responses first.
        server.build_response = cache(server.build_response)
        segmenter.segment(server.service_url, work_directory / "warm-up", scale=scale)
        server.intercept_request = lambda path: time.sleep(LATENCY_SECONDS)
        masks = []
        for source_name, uri in uris.items():
            start_time = time.perf_counter()
            result = segmenter.segment(uri, work_directory / source_name, scale=scale)
            elapsed_seconds = time.perf_counter() - start_time
            masks.append(read_mask(result.mask))
            print_row(source_name, scale, elapsed_seconds, float(compute_iou(masks[0], masks[-1])))


def benchmark_pdf(bundle_path, work_directory):
    tiff_path = work_directory / "large.tif"
    write_repeated_strip(tiff_path, build_mosaic(1024, PDF_SIDE_LENGTH), PDF_SIDE_LENGTH)
    rasterio.shutil.copy(tiff_path, work_directory / "large.jpg", driver="JPEG")
    for codec in ("jpeg", "deflate"):
        pdf_path = work_directory / f"{codec}.pdf"
        rasterio.shutil.copy(tiff_path, pdf_path, driver="PDF", compress=codec, dpi=400)
    print_row("200 megapixels", "Seconds", "MB")
    for file_name in ("large.jpg", "jpeg.pdf", "deflate.pdf"):
        arguments = bundle_path, work_directory / file_name, work_directory / "out"
        print_row(file_name, *run_in_subprocess("sources", "time_segmentation", *arguments))


if __name__ == "__main__":
    print_row("24 megapixels", "Scale", "Seconds", "IoU with the file's mask")
    iiif_benchmarks = [partial(benchmark_iiif, scale=scale) for scale in (1, 0.5)]
    for run_benchmark in (*iiif_benchmarks, benchmark_pdf):
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_benchmark(sys.argv[1], Path(temporary_directory))
