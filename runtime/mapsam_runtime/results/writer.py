"""Writes a sheet's predicted strips to staged files."""

from collections.abc import Collection
from contextlib import ExitStack, closing

import numpy as np

from mapsam_runtime.arrays import THRESHOLD_UINT8
from mapsam_runtime.results.mask_statistics import MaskStatistics
from mapsam_runtime.results.outputs import (
    CONFIDENCE,
    MASK,
    PREVIEW,
    PROBABILITIES,
    REVIEW_IMAGE,
    Output,
)
from mapsam_runtime.results.overview import Overview
from mapsam_runtime.results.previews import PreviewWriter
from mapsam_runtime.results.raster import RasterWriter
from mapsam_runtime.results.result_files import ResultFiles
from mapsam_runtime.results.saved_mask import quantise_probabilities
from mapsam_runtime.tiling.pipeline import PredictedStrip

# Deflate takes five times as long as PackBits or Zstandard.
_COMPRESSION: dict[Output, dict[str, str | int]] = {
    MASK: {"compress": "packbits"},  # Supported by every image editor
    CONFIDENCE: {"compress": "zstd", "zstd_level": 1},  # Only mapsam-edge reads this file.
    PROBABILITIES: {"compress": "deflate", "zlevel": 1},
}


class ResultWriter:
    """Writes the rasters and previews in `outputs`. Must be used within `configure_gdal`."""

    def __init__(self, files: ResultFiles, overview: Overview, outputs: Collection[Output]) -> None:
        self._paths = {output: files.get_staged_path(output) for output in outputs}
        self._overview, self.statistics = overview, MaskStatistics(overview)
        has_previews = PREVIEW in outputs or REVIEW_IMAGE in outputs
        self._preview_writer = PreviewWriter(overview) if has_previews else None
        self._writers: dict[Output, RasterWriter] = {}
        with ExitStack() as stack:
            for output, compression in _COMPRESSION.items():
                if output in outputs:
                    writer = RasterWriter(self._paths[output], overview.sheet, compression)
                    self._writers[output] = stack.enter_context(closing(writer))
            self._exit_stack = stack.pop_all()  # On success, the rasters stay open until `close`.

    def close(self) -> None:
        self._exit_stack.close()

    def write_strip(self, strip: PredictedStrip) -> None:
        top, probabilities = strip.top, strip.probabilities_uint8
        mask = (probabilities > THRESHOLD_UINT8) * np.uint8(255)
        if MASK in self._writers:
            self._writers[MASK].write_strip(top, mask, strip.valid_mask)
        if CONFIDENCE in self._writers:
            self._writers[CONFIDENCE].write_strip(top, quantise_probabilities(probabilities), None)
        if PROBABILITIES in self._writers:
            self._writers[PROBABILITIES].write_strip(top, probabilities, strip.valid_mask)
        if self._preview_writer:
            self._preview_writer.add_mask_strip(top, mask)
        self._overview.add_strip(strip)
        self.statistics.add_strip(strip, mask)

    def save_files(self) -> None:
        for writer in self._writers.values():
            writer.save_file()
        if self._preview_writer:
            preview_path, review_path = self._paths.get(PREVIEW), self._paths.get(REVIEW_IMAGE)
            self._preview_writer.save_images(preview_path, review_path, self.statistics.crops)
