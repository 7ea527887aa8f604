"""Loading of labelled images with the runtime's reader, so that training matches `infer`.

All labels are read and validated first, so that every error is reported before training starts.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from mapsam_edge.inputs.patches import resample_for_model
from mapsam_edge.labels.base import ImageLabelPair, raise_if_errors
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.sample import Sample
from mapsam_edge.labels.validation import raise_if_partially_labelled
from mapsam_runtime.arrays import THRESHOLD_UINT8, Array, Mask
from mapsam_runtime.errors import SheetError
from mapsam_runtime.model import Model
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.sheets.area_of_interest import AreaOfInterest, rasterise_strips
from mapsam_runtime.sheets.source import ReadOptions, Sheet, Strip, Window
from mapsam_runtime.tiling.scale import Scale, get_declared_ppi, select_scale


class _PackedMask:
    """A boolean mask stored at one bit per pixel."""

    def __init__(self, mask: Mask) -> None:
        self._bits, self._width = np.packbits(mask, axis=1), mask.shape[1]

    def to_mask(self) -> Mask:
        return np.unpackbits(self._bits, axis=1, count=self._width).view(bool)


@dataclass(frozen=True)
class LabelledSheet:
    """A sheet and its masks, which cover `window`, the bounding box of the labelled area."""

    sheet: Sheet
    pair: ImageLabelPair
    window: Window
    class_masks: dict[str, _PackedMask]
    label_valid_mask: _PackedMask
    annotated_classes: set[str] | None  # As in `LabelMasks`
    # Per feature, its class names; None if the feature was not annotated on this sheet.
    feature_classes: Sequence[set[str] | None] = ()

    def has_foreground(self, feature_index: int) -> bool:
        return not self.class_masks.keys().isdisjoint(self.feature_classes[feature_index] or ())

    def merge_class_masks(self, class_names: set[str] | None) -> Mask:
        merged_mask = np.zeros((self.window.height, self.window.width), bool)
        for name in self.class_masks.keys() & (class_names or ()):
            merged_mask |= self.class_masks[name].to_mask()
        return merged_mask

    def select_scale(self, model: Model, options: LabelOptions) -> Scale:
        ppi = options.ppi if model.ppi else None  # A model without `ppi` takes unscaled input.
        return select_scale(self.sheet, model, SheetOptions(ppi=ppi))

    def read_sample(self, scale: Scale, strip: Strip | None = None) -> Sample:
        """Return the oriented sample at `scale`. Pass `strip` if `window` was already read."""
        if strip is None:
            (strip,) = self.sheet.read_windows([self.window])
        self.pair.label.validate_pixels(strip.pixels)
        valid_mask = self.label_valid_mask.to_mask()
        if strip.valid_mask is not None:
            valid_mask &= strip.valid_mask

        def resample_mask(mask: Mask) -> Array:
            return resample_for_model(mask * np.uint8(255), self.sheet, scale)

        feature_masks = map(self.merge_class_masks, self.feature_classes)
        label = np.dstack([resample_mask(mask) for mask in feature_masks])
        annotated_flags = np.array([classes is not None for classes in self.feature_classes])
        valid_mask = (resample_mask(valid_mask) > THRESHOLD_UINT8)[..., None] & annotated_flags
        pixels = resample_for_model(strip.pixels, self.sheet, scale)
        return Sample(self.sheet.source.name, pixels, label, valid_mask)


def read_labels(pairs: Sequence[ImageLabelPair], options: LabelOptions) -> list[LabelledSheet]:
    """Read all classes of `pairs`. `features.assign_features` maps them to features."""
    return _apply_to_all(lambda pair: _read_pair(pair, options), pairs)


def read_samples(sheets: list[LabelledSheet], model: Model, options: LabelOptions) -> list[Sample]:
    """Read the pixels of `sheets`, at the scale of `model`."""
    return _apply_to_all(
        lambda sheet: sheet.read_sample(sheet.select_scale(model, options)), sheets
    )


def compute_median_ppi(sheets: Iterable[LabelledSheet]) -> float | None:
    ppi_values = [ppi[0] for sheet in sheets if (ppi := get_declared_ppi(sheet.sheet))]
    return round(statistics.median_low(ppi_values), 1) if ppi_values else None


def _apply_to_all[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to all `items`, then raise one `InputError` that lists each `SheetError`."""
    results, errors = [], []
    for item in items:
        try:
            results.append(function(item))
        except SheetError as error:
            errors.append(str(error))
    raise_if_errors(errors)
    return results


def _read_pair(pair: ImageLabelPair, options: LabelOptions) -> LabelledSheet:
    source, label_path = pair.source, pair.label.path
    if pair.page is None and source.page_count > 1:
        detail = f"the file has {source.page_count} pages; save the labelled page separately."
        raise SheetError(detail, path=source.uri)
    sheet = source.open_page(pair.page or 1, ReadOptions(options.white_level, options.crs))
    masks = pair.label.read_masks(sheet, options)

    valid_mask = np.ones(sheet.shape, bool) if masks.ignore_mask is None else ~masks.ignore_mask
    window, crop_slices = masks.window, np.s_[:, :]
    if window:
        _validate_project_options(options, label_path)
    else:
        if sheet.outline is not None:
            outline = shapely.Polygon(sheet.outline)
            valid_mask &= np.vstack(list(rasterise_strips([outline], sheet)))
        area_path = options.area or (options.labels if options.area_layer else None)
        if area_path is not None:
            valid_mask &= _read_area_mask(Path(area_path), options.area_layer, sheet)
        elif not options.whole_sheet:
            raise_if_partially_labelled(pair.label, masks, sheet)
        if not valid_mask.any():
            detail = f"no pixel of {source.name} is labelled; remove the image and its label."
            raise SheetError(detail, path=label_path)
        top, bottom = np.flatnonzero(valid_mask.any(1))[[0, -1]].tolist()
        left, right = np.flatnonzero(valid_mask.any(0))[[0, -1]].tolist()
        window = Window(top, left, bottom - top + 1, right - left + 1)
        crop_slices = np.s_[top : bottom + 1, left : right + 1]
    cropped_masks = {name: mask[crop_slices] for name, mask in masks.class_masks.items()}
    class_masks = {name: _PackedMask(mask) for name, mask in cropped_masks.items() if mask.any()}
    packed_mask = _PackedMask(valid_mask[crop_slices])
    return LabelledSheet(sheet, pair, window, class_masks, packed_mask, masks.annotated_classes)


def _validate_project_options(options: LabelOptions, label_path: Path) -> None:
    option_names = [name for name in ("area", "area_layer", "line_width") if getattr(options, name)]
    if flags := " and ".join(f"--{name.replace('_', '-')}" for name in option_names):
        detail = f"a studio project defines its annotation regions and line widths; omit {flags}."
        raise SheetError(detail, path=label_path)


def _read_area_mask(path: Path, layer: str | None, sheet: Sheet) -> Mask:
    mask = np.vstack(list(AreaOfInterest(path, layer).read_mask_strips(sheet)))
    if not mask.any():
        raise SheetError("--area selects no pixels; set the labelled area to white.", path=path)
    return mask
