"""`evaluate`: scores the production inference path against labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from mapsam_edge.common.docstrings import document_keywords
from mapsam_edge.common.progress import ProgressCallback, ignore_progress
from mapsam_edge.evaluation.plots import plot_comparison, save_plot
from mapsam_edge.evaluation.scorer import FeatureScorer, average_scores
from mapsam_edge.inference.segmenter import Engine, Segmenter, load_segmenter
from mapsam_edge.labels.features import LabelSet, assign_features, list_unused_classes
from mapsam_edge.labels.geometry_stats import measure_geometry_stats
from mapsam_edge.labels.layouts import find_pairs, require_pairs
from mapsam_edge.labels.loader import LabelledSheet, read_labels
from mapsam_edge.labels.options import LabelKeywords, LabelOptions
from mapsam_edge.labels.provenance import exclude_training_sheets, get_provenance
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.model import GeometryStats, to_feature_names
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.tiling.pipeline import predict_image
from mapsam_runtime.tiling.scale import IDENTITY_SCALE, select_scale

MAX_TOLERANCE = 20


@document_keywords(LabelKeywords)
def evaluate(
    engine: Engine,
    data: StrPath,
    *,
    feature: str | Sequence[str] | None = None,
    split: str = "test",
    tiles: bool = False,
    tolerance: int = 3,
    overlap: int | None = None,
    picture: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **label_keywords: Unpack[LabelKeywords],
) -> dict[str, Any]:
    """Score a model against labels, from 0 to 1: pooled over all pixels, and averaged per tile.

    The model's training images are excluded, unless there are no other images. The result has
    each feature's scores under "features", and their means at the top level.

    Args:
        engine: The path of a bundle, or a loaded `Segmenter`.
        data: Labelled images, in a layout that `train` reads.
        feature: The model's features to score; by default, all that are labelled.
        split: The dataset split to score.
        tiles: Segment each tile separately, as in the MapSAM paper, instead of whole images.
        tolerance: The maximum offset in pixels that the tolerant scores accept.
        overlap: The overlap of adjacent tiles, in pixels.
        picture: The path of a PNG file in which to plot the tiles with the most errors.
        progress: Called with a status message and the completed fraction.
    """
    if not 1 <= tolerance <= MAX_TOLERANCE:
        raise InputError(f"--tolerance must be 1 to {MAX_TOLERANCE} pixels; got {tolerance}.")
    options = LabelOptions(**label_keywords)
    pairs = require_pairs(data, split, options.labels)
    segmenter = load_segmenter(engine)
    model, tile_size = segmenter.model, segmenter.model.tiles.default_size
    features = _select_features(segmenter, to_feature_names(feature))
    overlap = SheetOptions(overlap=overlap).resolve_overlap(model)
    label_set = LabelSet(Path(data).resolve().stem, read_labels(pairs, options))
    sheets = assign_features([label_set], features, options)
    if not sheets:
        raise InputError(f"{data}: no image is labelled for {' or '.join(features)}.")
    provenance = get_provenance(segmenter.predictor.source)
    unseen_sheets = exclude_training_sheets(sheets, provenance)
    training_image_count = len(sheets) - len(unseen_sheets)
    if unseen_sheets and split != "train":
        sheets = unseen_sheets
    is_test: bool | None = len(sheets) == len(unseen_sheets) and split != "train"
    if is_test and not provenance and _is_in_training_split(pairs[0].source.uri, data, options):
        is_test = None

    scorers = []
    for index, feature_name in enumerate(features):
        label_stats = model.get_geometry_stats(feature_name) or _measure_label_stats(sheets, index)
        scorers.append(FeatureScorer(feature_name, label_stats.geometry_type, tile_size, tolerance))
    for sheet_index, labelled_sheet in enumerate(sheets):
        progress(labelled_sheet.sheet.source.name, sheet_index / len(sheets))
        scale = select_scale(labelled_sheet.sheet, model, SheetOptions(ppi=options.ppi))
        sheet_sample = labelled_sheet.read_sample(scale if tiles else IDENTITY_SCALE)
        if tiles:  # The sample is already at the model's scale.
            scale = IDENTITY_SCALE
        elif labelled_sheet.sheet.orientation.is_transposed:
            scale = replace(scale, x=scale.y, y=scale.x)
        for sample in sheet_sample.split_tiles(tile_size) if tiles else [sheet_sample]:
            probabilities_uint8 = predict_image(segmenter.predictor, sample.pixels, scale, overlap)
            for index, scorer in enumerate(scorers):
                caption = sample.name if len(features) == 1 else f"{sample.name}, {scorer.feature}"
                prediction = probabilities_uint8[..., [model.features.index(scorer.feature)]]
                stats = model.get_geometry_stats(scorer.feature)
                stats = stats and stats.scale_by(1 / scale.mean)
                scorer.add_sample(sample.select_feature(index, caption), prediction, stats)

    valid_scorers = [scorer for scorer in scorers if scorer.pooled_counts.valid]
    if picture is not None:
        case_count = max(3, 12 // max(1, len(valid_scorers)))
        cases = [case for scorer in valid_scorers for case in scorer.worst_cases[:case_count]]
        save_plot(plot_comparison(cases), Path(picture))
    # A feature with no labelled and no predicted pixels would score 0 and lower the means.
    reported_scorers = [
        scorer
        for scorer in valid_scorers
        if scorer.pooled_counts.labelled or scorer.pooled_counts.predicted
    ] or valid_scorers
    return {  # The keys are public API.
        **average_scores([scorer.scores for scorer in reported_scorers or scorers]),
        "features": {scorer.feature: scorer.scores for scorer in reported_scorers},
        "other_classes": list_unused_classes(sheets),
        "is_test": is_test,
        "training_images": training_image_count,
        "images": len(sheets),
        "tiles": max(len(scorer.tile_counts) for scorer in scorers),
        "backend": segmenter.backend,
        "precision_used": segmenter.precision,
        "picture": None if picture is None else str(picture),
    }


def _select_features(segmenter: Segmenter, requested_features: Sequence[str]) -> list[str]:
    model_features = {feature.casefold(): feature for feature in segmenter.features}
    for feature in requested_features:
        if feature.casefold() not in model_features:
            detail = f"--feature must be one of {segmenter.model.display_name}; got {feature}."
            raise InputError(detail, path=segmenter.path)
    features = dict.fromkeys(model_features[feature.casefold()] for feature in requested_features)
    return list(features) or segmenter.features


def _measure_label_stats(sheets: list[LabelledSheet], feature_index: int) -> GeometryStats:
    sheets = [sheet for sheet in sheets if sheet.has_foreground(feature_index)][:10]
    masks = [sheet.merge_class_masks(sheet.feature_classes[feature_index]) for sheet in sheets]
    return measure_geometry_stats(masks)


def _is_in_training_split(uri: str, data_path: StrPath, options: LabelOptions) -> bool:
    try:
        pairs = find_pairs(data_path, "train", options.labels) or []
    except InputError:  # The evaluated split was readable, so the training split differs.
        return False
    return any(pair.source.uri == uri for pair in pairs)
