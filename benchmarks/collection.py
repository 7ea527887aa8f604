"""Large collections: resuming, memory, the report, and directories of tiles.

python -m benchmarks.collection student.mapsam
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import msgspec
from PIL import Image

import mapsam_edge
from benchmarks.common import (
    build_mosaic,
    measure_seconds,
    print_row,
    run_in_subprocess,
    time_command,
)
from mapsam_runtime.sheets.factory import create_source
from tests.helpers import run_chromium

RESULT_COUNT, TILE_COUNT, SHEET_COUNT = 40_000, 5000, 500


def create_hard_links(source_path, link_directory, link_count):
    link_directory.mkdir()
    for index in range(link_count):
        os.link(source_path, link_directory / f"{index}{source_path.suffix}")
    return link_directory


def create_completed_collection(bundle_path, tile_path, work_directory):
    """Segment one sheet, and copy its result and record for all other sheets."""
    input_directory = create_hard_links(tile_path, work_directory / "collection", RESULT_COUNT)
    output_directory = work_directory / "results"
    result = mapsam_edge.Segmenter(bundle_path).segment(input_directory / "0.png", output_directory)
    record = json.loads(result.record.read_text())
    for index in range(1, RESULT_COUNT):
        sheet_path = input_directory / f"{index}.png"
        path_prefix = output_directory / f"{sheet_path.name}.{result.feature}"
        signature = msgspec.to_builtins(create_source(sheet_path).signature)
        record["input"] |= {"path": str(sheet_path), "stamp": signature}  # Stored keys
        Path(f"{path_prefix}.record.json").write_text(json.dumps(record, indent=1))
        for suffix in record["results"]:
            source_path = output_directory / f"0.png.{result.feature}.{suffix}"
            os.link(source_path, f"{path_prefix}.{suffix}")
    return input_directory, output_directory


def measure_memory(bundle_path, input_directory, output_directory):
    """Return the peak resident memory in MB per batch of 100 sheets."""
    resident_mb = []

    def record_memory(result):
        resident_mb.append(int(Path("/proc/self/statm").read_text().split()[1]) // 256)

    mapsam_edge.infer(bundle_path, input_directory, output_directory, on_result=record_memory)
    return [max(resident_mb[start : start + 100]) for start in range(0, SHEET_COUNT, 100)]


def run_benchmarks(bundle_path, work_directory):
    for filename in ("tile.png", "other.png"):
        Image.fromarray(build_mosaic(224, 224)).save(work_directory / filename)
    Image.fromarray(build_mosaic(600, 600)).save(work_directory / "sheet.tif")
    tile_path, profile_directory = work_directory / "tile.png", work_directory / "profile"
    input_directory, output_directory = create_completed_collection(
        bundle_path, tile_path, work_directory
    )
    infer_arguments = "infer", "--engine", bundle_path
    timing = time_command(*infer_arguments, input_directory, "-o", output_directory)
    print_row(f"Second run over {RESULT_COUNT:,} sheets", *timing)
    print_row("Writing the report", *time_command("report", output_directory))
    page_path = output_directory / "report.html"
    duration = measure_seconds(lambda: run_chromium(page_path, profile_directory, "--dump-dom"))
    print_row("Chromium, from launch to the rendered report", duration, "")
    input_directory = create_hard_links(
        work_directory / "other.png", work_directory / "tiles", TILE_COUNT
    )
    timing = time_command(*infer_arguments, input_directory, "-o", work_directory / "tile-results")
    print_row(f"A directory of {TILE_COUNT:,} tiles", *timing)
    input_directory = create_hard_links(
        work_directory / "sheet.tif", work_directory / "sheets", SHEET_COUNT
    )
    arguments = bundle_path, input_directory, work_directory / "sheet-results"
    peaks_mb, _ = run_in_subprocess("collection", "measure_memory", *arguments)
    print_row("Peak MB per 100 sheets", peaks_mb, "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmarks(Path(sys.argv[1]), Path(temporary_directory))
