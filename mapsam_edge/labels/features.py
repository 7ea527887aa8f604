"""The mapping from label classes to features, and the images annotated for each feature."""

import dataclasses
from collections.abc import Sequence

from mapsam_edge.labels.formats.raster import RasterLabel
from mapsam_edge.labels.formats.vector import DEFAULT_CLASS
from mapsam_edge.labels.loader import LabelledSheet
from mapsam_edge.labels.options import LabelOptions
from mapsam_edge.labels.validation import raise_if_inverted
from mapsam_runtime.errors import InputError
from mapsam_runtime.model import sanitise_feature_name


@dataclasses.dataclass(frozen=True)
class LabelSet:
    """Sheets of one dataset. A class present on any sheet is treated as annotated on all."""

    directory_name: str
    sheets: Sequence[LabelledSheet]

    @property
    def present_classes(self) -> set[str]:
        return {name for sheet in self.sheets for name in sheet.class_masks}

    @property
    def annotated_classes(self) -> set[str]:
        return self.present_classes.union(*(sheet.annotated_classes or () for sheet in self.sheets))


def infer_feature_names(label_sets: Sequence[LabelSet], options: LabelOptions) -> tuple[str, ...]:
    """Return one feature name per named class, or else the first `directory_name`."""
    class_names = [name for label_set in label_sets for name in label_set.present_classes]
    feature_names = sorted(map(sanitise_feature_name, filter(_is_named_class, class_names)))
    unique_names = {name.casefold(): name for name in feature_names}
    if len(unique_names) < 2 or options.classes:
        return (sanitise_feature_name(label_sets[0].directory_name),)
    return tuple(unique_names[key] for key in sorted(unique_names))


def assign_features(
    label_sets: Sequence[LabelSet], features: Sequence[str], options: LabelOptions
) -> list[LabelledSheet]:
    """Return the sheets that are annotated for any of `features`, with `feature_classes` set."""
    all_classes = set[str]().union(*(label_set.annotated_classes for label_set in label_sets))
    option_classes = _resolve_class_option(label_sets, all_classes, features, options)
    option_groups, all_sheets = [option_classes] if option_classes else [], []
    for label_set in label_sets:
        class_groups = option_groups or _map_classes(features, label_set, all_classes)
        set_classes, sheets = label_set.annotated_classes, []
        for sheet in label_set.sheets:
            is_implicit = len(features) == 1 and sheet.annotated_classes is None
            classes = set_classes if sheet.annotated_classes is None else sheet.annotated_classes
            groups = [group if is_implicit or group & classes else None for group in class_groups]
            if any(group is not None for group in groups):
                sheets.append(dataclasses.replace(sheet, feature_classes=groups))
        has_named_class = any(map(_is_named_class, set[str]().union(*class_groups)))
        if not options.feature_colour and not has_named_class:
            _validate_polarity(sheets)
        all_sheets += sheets
    return all_sheets


def list_unused_classes(sheets: Sequence[LabelledSheet]) -> list[str]:
    """Return the classes that belong to no feature, and are treated as background."""
    unused_classes: set[str] = set()
    for sheet in sheets:
        unused_classes |= set(sheet.class_masks).difference(*filter(None, sheet.feature_classes))
    return sorted(unused_classes)


def _resolve_class_option(
    label_sets: Sequence[LabelSet],
    all_classes: set[str],
    features: Sequence[str],
    options: LabelOptions,
) -> set[str]:
    option_values = [options.classes] if isinstance(options.classes, str) else options.classes
    if option_values and len(features) > 1:
        raise InputError(
            f"--class requires one feature; got {len(features)} ({', '.join(features)}). Select "
            "one with --feature, or omit --class."
        )
    class_keys = [value.casefold() for value in option_values]
    matches = [{name for name in all_classes if name.casefold() == key} for key in class_keys]
    if all_classes and not all(matches):
        raise InputError(
            f"{label_sets[0].sheets[0].pair.label.path}: --class must be among "
            f"{', '.join(sorted(all_classes))}; got {', '.join(option_values)}."
        )
    selected_classes = set[str]().union(*matches)
    for classes in (label_set.annotated_classes for label_set in label_sets):
        if selected_classes and len(classes) == 1 and not any(map(_is_named_class, classes)):
            selected_classes |= classes  # A single unnamed class is taken to be the feature.
    return selected_classes


def _map_classes(
    features: Sequence[str], label_set: LabelSet, all_classes: set[str]
) -> list[set[str]]:
    classes = label_set.annotated_classes
    name_matches = [_match_name(feature, classes) for feature in features]
    if any(name_matches) or not classes:
        return name_matches
    if len(classes) == 1:
        is_other_feature = _is_named_class(min(classes)) and _match_name(features[0], all_classes)
        if len(features) == 1 and not is_other_feature:
            return [classes]
        directory_names = {label_set.directory_name}
        matches = [classes if _match_name(name, directory_names) else set() for name in features]
        if any(matches):
            return matches
    hint = f"no class is named {' or '.join(features)}, so name the classes in classes.txt"
    if len(features) == 1:
        hint = f"select the classes of {features[0]} with --class, or name them in classes.txt"
    count_text = "one class" if len(classes) == 1 else f"{len(classes)} classes"
    detail = f"these labels have {count_text}: {', '.join(sorted(classes))}; {hint}."
    raise InputError(detail, path=label_set.sheets[-1].pair.label.path)


def _match_name(feature: str, names: set[str]) -> set[str]:
    return {name for name in names if sanitise_feature_name(name).casefold() == feature.casefold()}


def _is_named_class(class_name: str) -> bool:
    return not (class_name.startswith("#") or class_name.isdecimal() or class_name == DEFAULT_CLASS)


def _validate_polarity(sheets: Sequence[LabelledSheet]) -> None:
    sheets = [sheet for sheet in sheets if isinstance(sheet.pair.label, RasterLabel)]
    foreground_count = valid_count = 0
    for sheet in sheets:
        valid_mask = sheet.label_valid_mask.to_mask()
        classes = set[str]().union(*filter(None, sheet.feature_classes))
        colour_classes = {name for name in classes if name.startswith("#")}
        foreground_count += int((sheet.merge_class_masks(colour_classes) & valid_mask).sum())
        valid_count += int(valid_mask.sum())
    if sheets:
        raise_if_inverted(sheets[0].pair.label.path, foreground_count / max(1, valid_count))
