"""Writes a mask or probabilities as a tiled GeoTIFF on the sheet's pixel grid."""

import uuid
from pathlib import Path

import numpy as np
from rasterio.io import DatasetWriter, MemoryFile
from rasterio.windows import Window

from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.georef.georeferencing import METHOD_TAG
from mapsam_runtime.sheets.source import STRIP_HEIGHT, Sheet


class RasterWriter:
    """Must be used within `configure_gdal`.

    The compressed file is built in memory, because GDAL does not report write errors (such as a
    full disk) while closing a file, and cannot open every file name.
    """

    def __init__(self, path: Path, sheet: Sheet, compression: dict[str, str | int]) -> None:
        self._path, self._sheet = path, sheet
        memory_directory = uuid.uuid4().hex
        self._image_file = MemoryFile(dirname=memory_directory, filename="raster.tif")
        self._sidecar_file = MemoryFile(dirname=memory_directory, filename="raster.tif.aux.xml")
        self._dataset = DatasetWriter(
            self._image_file.name,
            "w",
            driver="GTiff",
            width=sheet.width,
            height=sheet.height,
            count=1,
            dtype="uint8",
            tiled=True,
            blockxsize=STRIP_HEIGHT,
            blockysize=STRIP_HEIGHT,
            bigtiff="if_safer",
            **compression,
            **sheet.georeferencing.profile,
        )
        if sheet.georeferencing.is_nonlinear:
            self._dataset.update_tags(**{METHOD_TAG: sheet.georeferencing.method})

    def write_strip(self, top: int, values: Array, valid_mask: Mask | None) -> None:
        window = Window(0, top, self._sheet.width, len(values))
        self._dataset.write(values[None], window=window)
        if valid_mask is not None:
            self._dataset.write_mask(valid_mask * np.uint8(255), window=window)

    def save_file(self) -> None:
        self._dataset.close()
        self._path.write_bytes(self._image_file.getbuffer())
        if len(self._sidecar_file):
            sidecar_path = self._path.with_name(f"{self._path.name}.aux.xml")
            sidecar_path.write_bytes(self._sidecar_file.getbuffer())
        if self._sheet.orientation.tag != 1:
            import tifftools  # GDAL cannot write this tag.

            tags = [("Orientation", self._sheet.orientation.tag)]
            tifftools.tiff_set(str(self._path), overwrite=True, setlist=tags)

    def close(self) -> None:
        for resource in (self._dataset, self._image_file, self._sidecar_file):
            resource.close()
