"""Maps the colours of mask images to classes: 0/255, indices, palettes, colours, antialiasing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mapsam_runtime.arrays import Array, Mask
from mapsam_runtime.errors import SheetError
from mapsam_runtime.georef.georeferencing import get_image_corners
from mapsam_runtime.georef.transforms import apply_affine
from mapsam_runtime.sheets.class_tables import UNLABELLED_NAMES, ClassTable, is_class_name
from mapsam_runtime.sheets.mask_image import (
    MASKED,
    MAX_CLASS_INDEX,
    NODATA,
    NOT_A_MASK_MESSAGE,
    TRANSPARENT,
    MaskImage,
)
from mapsam_runtime.sheets.source import Sheet

BACKGROUND, UNLABELLED = 0, 255  # Class indices start at 1.

_BLACK, _WHITE = np.zeros(3, int), np.full(3, 255)
_VOC_VOID = (224, 224, 192)  # Pascal VOC's colour for unlabelled pixels
_MIN_CLASS_PIXELS = 16  # A colour with fewer pixels is noise.
_TOLERANCE = 0.2  # Colours within this fraction of the mask's contrast are one class.
_MAX_GREY_SPREAD = 24  # A colour whose channels differ by less is grey.
_MAX_DISCRETE_COLOURS = 6  # A mask with antialiased edges exceeds this count.
_MAX_CLASSES = 64


@dataclass(frozen=True)
class ClassMask:
    """A mask image and the class of each of its colours."""

    image: MaskImage
    class_names: list[str]  # Of classes 1, 2, ...: from the class table, else the index or #RRGGBB
    class_by_code: Array  # Parallel to `image.codes`

    def read_class_strips(self, sheet: Sheet) -> Iterator[Array]:
        """Yield class indices on the stored grid of `sheet`, aligning the two oriented images."""
        _validate_grid(self.image.sheet, sheet)
        mask_orientation = self.image.sheet.orientation
        strips = self.image.read_strips(self.class_by_code.astype(np.uint8))
        if mask_orientation == sheet.orientation:
            return strips
        oriented_classes = mask_orientation.to_oriented(np.concatenate(list(strips)))
        classes = sheet.orientation.to_stored(oriented_classes)
        return (classes[top : top + height] for top, _, height, _ in sheet.get_strip_windows())

    def read_mask_strips(self, sheet: Sheet) -> Iterator[Mask]:
        """Yield the union of all classes."""
        strips = self.read_class_strips(sheet)
        return ((strip != BACKGROUND) & (strip != UNLABELLED) for strip in strips)


def read_binary_mask(path: Path) -> ClassMask:
    image = MaskImage(path)
    mask = MaskSet([image], None, None).classify_image(image)
    if len(mask.class_names) > 1:
        reason = f"the mask has {len(mask.class_names)} classes ({', '.join(mask.class_names)})"
        raise SheetError(f"{reason}; save one feature, white on black.", path=path)
    return mask


class MaskSet:
    """Masks that share an encoding. In a single mask, the meaning of 1 or 255 may be ambiguous.

    `feature_colour` is "white" or "black" if the user has specified the foreground colour.
    """

    def __init__(
        self,
        images: Sequence[MaskImage],
        class_table: ClassTable | None,
        feature_colour: str | None,
    ) -> None:
        self._table, self._feature_colour = class_table, feature_colour
        has_encoding = feature_colour or (class_table and class_table.name_by_index)
        self._indexed_images = set() if has_encoding else set(filter(_has_class_indices, images))
        grey_levels = {grey for image in self._indexed_images for grey in _get_grey_levels(image)}
        has_nodata = any(image.pixel_counts[NODATA] for image in self._indexed_images)
        self._has_void = 255 in grey_levels or has_nodata
        self._has_multiple_classes = bool(grey_levels - {0, 1, 255})
        colour_images = (image for image in images if image not in self._indexed_images)
        backgrounds = (_find_background(image) for image in colour_images if len(image.codes) > 1)
        self._default_background = next(backgrounds, None)
        self._named_colours: list[Array] = []

    def classify_image(self, image: MaskImage) -> ClassMask:
        table = self._table
        if table and table.name_by_index:
            code_names = _look_up_indices(image, table)
        elif table and len(table.name_by_colour) > 1:
            code_names = _look_up_colours(image, table)
        elif self._is_indexed(image):
            grey_levels = _get_grey_levels(image, include_sentinels=True)
            code_names = list(map(self._get_index_name, grey_levels))
        else:
            code_names = self._classify_colours(image)
        # Some programs tag 255 as nodata in a binary mask of 0 and 255.
        is_white_nodata = image.nodata_value == 255 and image.codes.tolist() == [NODATA, 0]
        if is_white_nodata and not self._has_void and not (table and table.name_by_index):
            return ClassMask(image, [self._get_colour_name(_WHITE)], np.array([1, BACKGROUND]))

        class_names = list(filter(is_class_name, dict.fromkeys(code_names)))
        index_by_name = {name: index for index, name in enumerate(class_names, 1)}
        void_names = [name for name in code_names if name.lower() in UNLABELLED_NAMES]
        index_by_name |= dict.fromkeys(void_names, UNLABELLED)
        class_by_code = np.array([index_by_name.get(name, BACKGROUND) for name in code_names])
        class_by_code[image.codes == MASKED] = UNLABELLED
        # Nodata is unlabelled if the mask has a background colour, and is the background otherwise.
        has_background = (class_by_code[image.codes >= 0] == BACKGROUND).any()
        class_by_code[image.codes == NODATA] = UNLABELLED if has_background else BACKGROUND
        return ClassMask(image, class_names, class_by_code)

    def _is_indexed(self, image: MaskImage) -> bool:
        if image in self._indexed_images:
            return True
        grey_levels = set(_get_grey_levels(image))
        if self._feature_colour or not _are_class_indices(grey_levels):
            return False
        if 255 in grey_levels:
            return self._has_void
        # A uniform low value is an index, except among 0/255 masks, where it is a noisy black.
        return bool(self._indexed_images) or self._default_background is None

    def _get_index_name(self, index: int) -> str:
        if index in (BACKGROUND, UNLABELLED):
            return "void" if index else "background"
        is_multiclass = self._has_multiple_classes or index > 1
        return str(index) if is_multiclass else self._get_colour_name(_WHITE)

    def _classify_colours(self, image: MaskImage) -> list[str]:
        colours, pixel_counts, valid_mask = image.colours, image.pixel_counts, image.codes >= 0
        pixel_count = pixel_counts.total()
        transparent_fraction = (pixel_counts[TRANSPARENT] + pixel_counts[NODATA]) / pixel_count
        is_tiff = image.path.suffix.lower() in (".tif", ".tiff")  # A TIFF may have a wide collar.
        is_mostly_transparent = transparent_fraction > (0.8 if is_tiff else 0.5)
        if not colours.any() and valid_mask.any() and is_mostly_transparent:
            foreground_name = self._get_colour_name(_WHITE)
            return [foreground_name if is_valid else "background" for is_valid in valid_mask]

        background = _find_background(image)
        if len(image.codes) == 1 and self._default_background is not None:
            background = self._default_background
        if self._feature_colour:
            background = _WHITE if self._feature_colour == "black" else _BLACK
        class_colours = _find_class_colours(image, background)
        distances = _compute_distances(colours, np.array([background, *class_colours]))
        blend_count = _get_code_counts(image)[distances.min(1) > _TOLERANCE * 255].sum()
        is_continuous_tone = len(image.codes) > 50 and blend_count > 0.3 * pixel_count
        if is_continuous_tone or len(class_colours) >= _MAX_CLASSES:
            detail = f"{len(image.codes):,}; limits: {_MAX_CLASSES - 1} classes, 30% blended pixels"
            raise SheetError(NOT_A_MASK_MESSAGE.format(detail), path=image.path)
        class_names = ["background", *map(self._get_colour_name, class_colours)]
        has_black = _get_code_counts(image)[valid_mask & ~colours.any(1)].sum() >= _MIN_CLASS_PIXELS
        if transparent_fraction > 0.8 and has_black and np.ptp(class_colours, axis=1).any():
            # Among other colours on a transparent background, black is a class too.
            class_names[0] = self._get_colour_name(_BLACK)
        # Assigning the nearest colour thresholds antialiased edges at their midpoint.
        assignments = zip(distances.argmin(1), valid_mask, strict=True)
        return [class_names[index] if is_valid else "background" for index, is_valid in assignments]

    def _get_colour_name(self, colour: Array) -> str:
        """Return the same name in all masks of the set, even if JPEG has shifted `colour`."""
        if tuple(colour) == _VOC_VOID:
            return "void"
        for table_colour, name in self._table.name_by_colour.items() if self._table else ():
            if np.abs(colour - table_colour).max() <= _TOLERANCE * 255:
                return name
        for named_colour in self._named_colours:
            if np.abs(named_colour - colour).max() <= _TOLERANCE * 128:
                return _to_hex(named_colour)
        self._named_colours.append(colour)
        return _to_hex(colour)


def _get_grey_levels(image: MaskImage, include_sentinels: bool = False) -> list[int]:
    """Return the grey level of each colour, or -1 for a colour that is not grey."""
    colours = image.colours if include_sentinels else image.colours[image.codes >= 0]
    return list(np.where(np.ptp(colours, axis=1) == 0, colours[:, 0], -1).tolist())


def _get_code_counts(image: MaskImage) -> Array:
    return np.array([image.pixel_counts[code] for code in image.codes.tolist()])


def _are_class_indices(grey_levels: set[int]) -> bool:
    return all(0 <= grey <= MAX_CLASS_INDEX or grey == 255 for grey in grey_levels)


def _has_class_indices(image: MaskImage) -> bool:
    """Whether `image` alone shows that its near-black grey levels are class indices."""
    grey_levels = set(_get_grey_levels(image, include_sentinels=True))
    indices = grey_levels - {0, 255}
    filled_levels = {int(colour[0]) for colour in _rank_colours(image, image.interior_counts)}
    has_filled_indices = len(indices) > 1 and indices <= filled_levels
    if has_filled_indices and 0 in grey_levels and 0 < min(indices) <= MAX_CLASS_INDEX:
        return max(indices) > 2 or 255 not in grey_levels  # Such as 0, 1 and 100
    if not _are_class_indices(grey_levels) or not indices or len(grey_levels - {255}) < 2:
        return False
    if 255 not in grey_levels or max(indices) > 2:
        return True
    # 0, 1 and 255 are either a class with unlabelled regions, or white on a noisy black.
    transitions = image.transition_counts
    inside_count = transitions["inside_zero"] + transitions["inside_index"]
    if transitions["between"] >= inside_count or 2 * inside_count <= transitions["direct"]:
        return True  # 255 outlines the class, or is rare.
    min_inside_count = min(transitions["inside_index"], transitions["inside_zero"])
    if min_inside_count >= inside_count / 10 and inside_count > transitions["direct"]:
        return False
    levels_text = ", ".join(map(str, sorted(grey_levels)))
    reason = f"the mask contains {levels_text}, so the feature is ambiguous"
    hint = "pass --feature-colour white, or name the classes in a classes.txt"
    raise SheetError(f"{reason}; {hint}.", path=image.path)


def _look_up_indices(image: MaskImage, table: ClassTable) -> list[str]:
    codes = image.codes.clip(min=0).tolist()
    indices = codes if image.has_one_band else _get_grey_levels(image, include_sentinels=True)
    name_by_index = {BACKGROUND: "background", UNLABELLED: "void"} | table.name_by_index
    if unknown_indices := sorted(set(indices) - name_by_index.keys()):
        description = "colours" if -1 in unknown_indices else f"the values {unknown_indices[:8]}"
        reason = f"the mask contains {description}, which {table.path.name} does not define"
        hint = "define them in that file, or save the mask without antialiasing or JPEG"
        raise SheetError(f"{reason}; {hint}.", path=image.path)
    return [name_by_index[index] for index in indices]


def _look_up_colours(image: MaskImage, table: ClassTable) -> list[str]:
    name_by_colour = {(0, 0, 0): "background", _VOC_VOID: "void"} | table.name_by_colour
    distances = _compute_distances(image.colours, np.array(list(name_by_colour)))
    is_antialiased = len(image.codes) > len(name_by_colour) + _MAX_DISCRETE_COLOURS
    pixel_counts = image.interior_counts if is_antialiased else image.pixel_counts
    for code, colour, distance in zip(image.codes, image.colours, distances.min(1), strict=True):
        if distance > _TOLERANCE * 128 and pixel_counts[int(code)] >= _MIN_CLASS_PIXELS:
            reason = f"the colour {_to_hex(colour)} is not defined in {table.path.name}"
            raise SheetError(f"{reason}; define it as a class or 'background'.", path=image.path)
    class_names = list(name_by_colour.values())
    return [class_names[index] for index in distances.argmin(1)]


def _find_background(image: MaskImage) -> Array:
    colours, pixel_counts = image.colours, image.pixel_counts
    contrast = max(128, np.ptp(colours, axis=0).max())
    darkest_colour: Array = colours[colours.sum(1).argmin()]
    is_dark = darkest_colour.max() <= _TOLERANCE * contrast
    if len(colours) == 1 or (is_dark and np.ptp(darkest_colour) < _MAX_GREY_SPREAD):
        return _BLACK
    if np.ptp(colours, axis=1).max() < _MAX_GREY_SPREAD:  # The brighter grey is the foreground.
        return darkest_colour
    fill_colours = _rank_colours(image, image.interior_counts)
    if any(colour.min() > 240 for colour in fill_colours):  # Colours on white
        return _WHITE
    is_palette = image.has_one_band and len(colours) <= _MAX_DISCRETE_COLOURS
    has_dominant_colour = max(pixel_counts.values()) >= 0.8 * pixel_counts.total()
    if is_palette and image.codes[0] == 0 and not has_dominant_colour:
        return np.asarray(colours[0])  # The first palette entry
    return fill_colours[0] if fill_colours else darkest_colour


def _find_class_colours(image: MaskImage, background: Array) -> list[Array]:
    colours = image.colours
    foreground = colours[np.abs(colours - background).sum(1).argmax()]
    contrast = np.abs(foreground - background).max()
    is_grey = np.ptp(colours, axis=1).max() <= _TOLERANCE * contrast
    candidates = _rank_colours(image, image.interior_counts)
    if len(colours) <= _MAX_DISCRETE_COLOURS and (contrast > 127 or not is_grey):
        candidates += _rank_colours(image, image.pixel_counts)  # Thin lines have no interior.
    elif contrast:
        candidates += _find_unblended_colours(image, background, foreground)

    palette = [background]
    for colour in candidates:
        if np.abs(colour - np.array(palette)).max(1).min() > _TOLERANCE * max(contrast, 128):
            palette.append(colour)
    if len(palette) > 2:
        return palette[1:]
    if is_grey and (len(palette) == 1 or np.abs(palette[1] - foreground).max() < 32):
        is_grey_fill = len(palette) == 2 and contrast < 200
        return [foreground if is_grey_fill else _BLACK if background.min() > 127 else _WHITE]
    return palette[1:] or [foreground]


def _rank_colours(image: MaskImage, pixel_counts: dict[int, int]) -> list[Array]:
    """Return the colours with `_MIN_CLASS_PIXELS` or more pixels, most frequent first."""
    codes = [code for code, count in pixel_counts.items() if count >= _MIN_CLASS_PIXELS]
    codes.sort(key=lambda code: -pixel_counts[code])
    return list(image.colours[np.searchsorted(image.codes, np.array(codes, int))])


def _find_unblended_colours(image: MaskImage, background: Array, foreground: Array) -> list[Array]:
    """Return `foreground` and the frequent colours that are not blends with `background`."""
    direction = (foreground - background) / np.linalg.norm(foreground - background)
    code_counts, deltas = _get_code_counts(image), image.colours - background
    residuals = np.linalg.norm(deltas - np.outer(deltas @ direction, direction), axis=1)
    min_count = max(_MIN_CLASS_PIXELS, code_counts[np.abs(deltas).max(1) > 64].sum() / 50)
    colours = list(image.colours[(residuals > _TOLERANCE * 255) & (code_counts >= min_count)])
    colours.sort(key=lambda colour: -np.abs(colour - background).sum())
    return [foreground, *colours] if colours else []


def _validate_grid(mask: Sheet, sheet: Sheet) -> None:
    height, width = mask.orientation.get_oriented_shape(mask.shape)
    sheet_height, sheet_width = sheet.orientation.get_oriented_shape(sheet.shape)
    if (height, width) != (sheet_height, sheet_width):
        sheet_size = f"{sheet.source.name} is {sheet_width} x {sheet_height}"
        reason = f"the mask is {width} x {height} px, and {sheet_size}"
        raise SheetError(f"{reason}; save the mask at the same size.", path=mask)
    actual, expected = mask.georeferencing, sheet.georeferencing
    if not actual.is_georeferenced or not expected.is_georeferenced or mask.shape != sheet.shape:
        return
    corners = get_image_corners(sheet.shape)
    map_coordinates = apply_affine(actual.affine, corners)
    if actual.crs and expected.crs and actual.crs != expected.crs:
        from rasterio.warp import transform

        map_coordinates = np.column_stack(transform(actual.crs, expected.crs, *map_coordinates.T))
    offset_px = np.abs(apply_affine(~expected.affine, map_coordinates) - corners).max()
    # Nonlinear fits to the same control points may be of different orders.
    if not offset_px <= (20 if actual.is_nonlinear or expected.is_nonlinear else 1):
        reason = f"the mask is up to {offset_px:,.0f} px off the grid of {sheet.source.name}"
        raise SheetError(f"{reason}; create it with the sheet's extent and pixel size.", path=mask)


def _compute_distances(colours: Array, palette: Array) -> Array:
    return np.asarray(np.linalg.norm(colours[:, None] - palette[None], axis=2))


def _to_hex(colour: Array) -> str:
    return f"#{bytes(colour.tolist()).hex().upper()}"
