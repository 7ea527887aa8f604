"""Conversion of raw samples to 8-bit sRGB. LittleCMS performs the ICC transforms."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from mapsam_runtime.arrays import Array, Pixels
from mapsam_runtime.errors import SheetError
from mapsam_runtime.sheets.header import Header

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_PILLOW_MODES = dict.fromkeys(["cmyk", "inverted-cmyk", "ycck"], "CMYK")
_PILLOW_MODES |= {"lab": "LAB", "icc-lab": "LAB"}


class ColourConverter:
    """Selects the colour bands of a dataset (`band_indexes`, from 1), and converts them."""

    def __init__(self, dataset: DatasetReader, header: Header, display_name: str) -> None:
        interpretations = list(dataset.colorinterp)
        self._colour_space = header.colour_space
        self._palette: Pixels | None = None
        self._pillow_mode = _PILLOW_MODES.get(header.colour_space or "", "RGB")
        if self._pillow_mode != "RGB":
            self.band_indexes = list(range(1, Image.getmodebands(self._pillow_mode) + 1))
        elif all(channel in interpretations for channel in _RGB):
            self.band_indexes = [interpretations.index(channel) + 1 for channel in _RGB]
        elif dataset.count - interpretations.count(ColorInterp.alpha) >= 3:
            self.band_indexes = [1, 2, 3]
        elif interpretations[0] == ColorInterp.palette:
            self.band_indexes, colormap = [1], dataset.colormap(1)
            self._palette = np.zeros((np.iinfo(dataset.dtypes[0]).max + 1, 4), np.uint8)
            self._palette[list(colormap)] = list(colormap.values())
        else:
            self.band_indexes, self._pillow_mode = [1], "L"
        try:
            self._icc_transform = _build_srgb_transform(self._pillow_mode, header.icc_profile)
        except (OSError, ImageCms.PyCMSError) as error:
            message = "the ICC profile is corrupt; save the image with a valid profile, or none."
            raise SheetError(message, path=display_name) from error

    @property
    def has_fixed_range(self) -> bool:
        """Palette indices, CMYK and Lab are not intensities, so they have no white level."""
        return self._palette is not None or self._colour_space is not None

    def get_palette_alpha(self, samples: Array) -> Array | None:
        return None if self._palette is None else self._palette[:, 3].take(samples[..., 0])

    def to_srgb(self, samples: Array, white_level: float) -> Pixels:
        """Convert raw (H, W, bands) `samples` to (H, W, 3)."""
        if self._palette is not None:
            pixels = self._palette[:, :3].take(samples[..., 0], axis=0)
        elif self._pillow_mode == "LAB":
            pixels = (samples >> 8 * (samples.itemsize - 1)).astype(np.uint8)
            if self._colour_space == "icc-lab":  # ICC Lab offsets a and b; TIFF Lab is signed.
                pixels[..., 1:] ^= 128
        else:
            pixels = _to_uint8(samples, white_level)
            if self._colour_space in ("min-is-white", "inverted-cmyk"):
                pixels = ~pixels
            elif self._colour_space == "ycck":  # JPEG encodes C, M and Y as if they were RGB.
                ycbcr = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels[..., :3].tobytes())
                pixels = np.dstack([np.asarray(ycbcr.convert("RGB")), ~pixels[..., 3]])
        if self._pillow_mode == "RGB" and self._icc_transform is None:
            return pixels
        buffer, transform = np.ascontiguousarray(pixels).data, self._icc_transform
        image = Image.frombytes(self._pillow_mode, pixels.shape[1::-1], buffer)
        return np.array(transform.apply(image) if transform else image.convert("RGB"))


def convert_image_to_srgb(image: Image.Image) -> Image.Image:
    """Transparent pixels are composited onto white."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _build_srgb_transform(image.mode, image.info.get("icc_profile"))
    return transform.apply(image) if transform else image.convert("RGB")


def _to_uint8(samples: Array, white_level: float) -> Pixels:
    if samples.dtype == np.uint8 and white_level == 255:
        return samples
    scaled_samples = np.multiply(samples, np.float32(255 / white_level), dtype=np.float32)
    if samples.dtype.kind == "f":
        np.nan_to_num(scaled_samples, copy=False)
    scaled_samples += 0.5
    return scaled_samples.clip(0, 255, out=scaled_samples).astype(np.uint8)


@lru_cache(maxsize=16)
def _build_srgb_transform(
    pillow_mode: str, icc_data: bytes | None
) -> ImageCms.ImageCmsTransform | None:
    """Return None if there is no applicable profile, or if the transform is the identity."""
    if pillow_mode == "LAB":
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB"))
    elif icc_data:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_data))
        # Editors keep an RGB profile after a conversion to greyscale, which viewers ignore.
        if profile.profile.xcolor_space.strip() != {"L": "GRAY"}.get(pillow_mode, pillow_mode):
            return None
    else:
        return None
    srgb_profile, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
    transform = ImageCms.buildTransform(profile, srgb_profile, pillow_mode, "RGB", flags=flags)
    if pillow_mode == "RGB":
        test_colours = (np.indices((16, 16, 16)).reshape(3, 64, 64).T * 17).astype(np.uint8)
        converted_colours = np.asarray(transform.apply(Image.fromarray(test_colours)))
        if np.abs(converted_colours.astype(int) - test_colours).max() <= 1:
            return None
    return transform
