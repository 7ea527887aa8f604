"""Converts an uploaded image file to a PNG of uint8 probabilities."""

import io
import math
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from mapsam_runtime.errors import SheetError, TooLargeError
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.sheets.decoder import Decoder
from mapsam_runtime.sheets.header import Header
from mapsam_runtime.sheets.image_file import ImageFile
from mapsam_runtime.sheets.sidecars import DirectoryListing
from mapsam_runtime.sheets.source import ReadOptions, Sheet
from mapsam_runtime.tiling.pipeline import PredictedStrip, TiledPrediction, predict_strips
from mapsam_runtime.tiling.scale import select_scale

MAX_MEGAPIXELS = 100


class _UploadedFile(ImageFile):
    """Caches decoders until `close`: opening a file takes half as long as decoding it."""

    def __init__(self, path: str) -> None:
        super().__init__(path, DirectoryListing(set()))
        self._decoders: dict[Header, Decoder] = {}
        self._exit_stack = ExitStack()

    @contextmanager
    def open_decoder(self, header: Header, display_name: str) -> Iterator[Decoder]:
        if header not in self._decoders:
            decoder_context = super().open_decoder(header, display_name)
            self._decoders[header] = self._exit_stack.enter_context(decoder_context)
        yield self._decoders[header]

    def close(self) -> None:
        self._exit_stack.close()


def predict_png(predictor: Predictor, body: bytes, feature: str, options: SheetOptions) -> bytes:
    """`body` is written to a temporary file, so that decoding is identical to `infer`."""
    if body.startswith(b"%PDF"):
        raise SheetError("The image is a PDF; send a page as an image, or use `mapsam-edge infer`.")
    file_descriptor, path = tempfile.mkstemp(prefix="mapsam-edge-")
    try:
        with open(file_descriptor, "wb") as file:
            file.write(body)
        with configure_gdal(), closing(_UploadedFile(path)) as source:
            if source.page_count > 1:
                raise SheetError(f"it has {source.page_count} pages; send one page per request.")
            sheet = source.open_page(1, ReadOptions.from_settings(options))
            return _predict_page(predictor, sheet, feature, options)
    except SheetError as error:  # The client does not know the temporary file's path.
        detail = error.detail.replace(path, "the image").replace(Path(path).name, "the image")
        raise type(error)(detail, path="The image") from error
    finally:
        os.unlink(path)


def _predict_page(predictor: Predictor, sheet: Sheet, feature: str, options: SheetOptions) -> bytes:
    scale = select_scale(sheet, predictor.model, options)
    megapixels = max(map(math.prod, (sheet.shape, scale.scale_shape(sheet.shape)))) / 1e6
    if megapixels > MAX_MEGAPIXELS:
        raise TooLargeError(
            f"it has {megapixels:,.0f} megapixels, as sent or at the model's scale, and the limit "
            f"is {MAX_MEGAPIXELS}; split the image, or use `mapsam-edge infer`."
        )
    probabilities = np.empty(sheet.shape, np.uint8)

    def store_strip(strip: PredictedStrip) -> None:
        bottom = strip.top + len(strip.probabilities_uint8)
        probabilities[strip.top : bottom] = strip.probabilities_uint8

    overlap = options.resolve_overlap(predictor.model)
    prediction = TiledPrediction(
        predictor, {feature: store_strip}, sheet.shape, sheet.orientation, scale, overlap
    )
    with closing(sheet.read_strips()) as strips:
        predict_strips(strips, [prediction])
    exif, buffer = Image.Exif(), io.BytesIO()
    if sheet.orientation.tag != 1:
        exif[ExifTags.Base.Orientation] = sheet.orientation.tag
    Image.fromarray(probabilities).save(buffer, "PNG", compress_type=zlib.Z_RLE, exif=exif or None)
    return buffer.getvalue()
