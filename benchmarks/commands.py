"""Benchmarks the wall time of CLI commands, including process startup.

python -m benchmarks.commands student.mapsam
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import build_mosaic, print_row, run_in_subprocess, time_command
from benchmarks.sheets import write_repeated_strip
from tests.helpers import DATA_DIRECTORY, REPOSITORY_ROOT, export_fake_bundle, write_raster


def run_benchmarks(bundle_path, work_directory):
    tile_path = write_raster(work_directory / "tile.tif", build_mosaic(224, 224))
    large_path, output_directory = work_directory / "large.tif", work_directory / "out"
    write_repeated_strip(large_path, build_mosaic(1024, 17_320), 17_320)
    infer_arguments = ["infer", "--engine", bundle_path, "-o", output_directory]
    evaluate_arguments = ["evaluate", "--engine", bundle_path, "-o", work_directory / "worst.png"]
    large_mask_path = output_directory / "large.tif.roads.mask.tif"
    checkpoint_path = REPOSITORY_ROOT / "examples/roads.pth"
    for row_label, arguments in {
        "infer, one tile": [*infer_arguments, tile_path],
        "infer, the Paris sheet": [*infer_arguments, DATA_DIRECTORY / "paris-1925/sheet.jpg"],
        "infer, 300 megapixels": [*infer_arguments, large_path],
        "vectorise, 300 megapixels": ["vectorise", large_mask_path, "--vectors", "lines"],
        "evaluate, ten sheets": [*evaluate_arguments, DATA_DIRECTORY / "dufour-roads"],
        "info": ["info", bundle_path],
        "export": ["export", checkpoint_path, "-o", work_directory / "roads.mapsam"],
    }.items():
        print_row(row_label, time_command(*arguments)[0])
    write_repeated_strip(large_path, build_mosaic(1024, 25_000), 25_000)
    fake_bundle_path = export_fake_bundle(work_directory / "fake.mapsam", tile=224)
    arguments = fake_bundle_path, large_path, output_directory
    _, peak_mb = run_in_subprocess("sheets", "segment_without_network", *arguments)
    print_row("25,000 x 25,000 px without the network: MB", peak_mb)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmarks(sys.argv[1], Path(temporary_directory))
