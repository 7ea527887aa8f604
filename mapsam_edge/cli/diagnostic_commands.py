"""The commands that inspect a model: evaluate, info, bench."""

import json
from typing import Any

import click

import mapsam_edge
from mapsam_edge.cli import options
from mapsam_edge.cli.command import Command
from mapsam_edge.cli.console import print_line, processing_started, show_progress
from mapsam_edge.cli.options import open_segmenter, pop_backend_options, research_option

_METRIC_NAMES = "precision", "recall", "f1", "iou"


@click.command(cls=Command, epilog="mapsam-edge evaluate --engine roads.mapsam labels/")
@click.argument("data")
@options.engine_option
@click.option("--feature", multiple=True, metavar="NAME", help="Score only this feature.")
@click.option("--split", default="test", show_default=True, help="The dataset split to score.")
@research_option("--tiles", is_flag=True, help="Segment each tile separately, as in the paper.")
@click.option(
    "--tolerance",
    default=3,
    metavar="PX",
    show_default=True,
    help="The maximum offset that the tolerant scores accept.",
)
@options.overlap_option
@click.option(
    "-o",
    "--output",
    "plot_path",
    metavar="PNG",
    help="The plot of the worst cases. [default: FEATURE-worst.png]",
)
@options.label_options
@options.backend_options
@options.json_option
def evaluate(engine: str, plot_path: str | None, as_json: bool, **kwargs: Any) -> None:
    """Score a model against labels."""
    segmenter = open_segmenter(engine, pop_backend_options(kwargs), as_json)
    model_name = segmenter.feature if len(segmenter.features) == 1 else segmenter.path.stem
    plot_path = plot_path or f"{model_name}-worst.png"
    with show_progress(as_json, is_validated=True) as progress:
        scores = mapsam_edge.evaluate(segmenter, **kwargs, picture=plot_path, progress=progress)
    if as_json:
        print_line(json.dumps(scores))
        return
    print_line(_describe_test_set(scores))
    for feature, feature_scores in scores["features"].items():
        _print_scores(feature, feature_scores, scores["images"], scores["tiles"])
    if unscored_features := [name for name in segmenter.features if name not in scores["features"]]:
        print_line(f"Not scored: {', '.join(unscored_features)}.")
    if len(scores["features"]) > 1:
        print_line(f"Mean IoU of the features: {scores['iou']:.3f}.")
    if scores["other_classes"]:
        print_line(f"Counted as background: {', '.join(scores['other_classes'])}.")
    print_line(f"The worst cases are in {plot_path}.")


def _print_scores(feature: str, scores: dict[str, Any], image_count: int, tile_count: int) -> None:
    print_line(f"{feature:22}{'precision':>10}{'recall':>10}{'F1':>10}{'IoU':>10}")
    for row_label, metrics in (
        (f"Pooled, {image_count} images", scores),
        (f"Mean of {tile_count} tiles", scores["per_tile"]),
        (f"Within {scores['tolerant']['pixels']} px", scores["tolerant"]),
    ):
        cells = [f"{metrics[metric]:10.3f}" for metric in _METRIC_NAMES if metric in metrics]
        print_line(f"{row_label:22}{''.join(cells)}")
    geometry_scores, empty_tiles = scores["shapes"], scores["empty_tiles"]  # Public JSON keys
    if "pq" in geometry_scores:
        print_line(f"Polygons: panoptic quality {geometry_scores['pq']:.3f}.")
    if "routes" in geometry_scores:
        print_line(
            f"Lines: {geometry_scores['routes']:.1%} of routes are correct, and "
            f"{geometry_scores['length_on_labels']:.1%} of their length is on the labels."
        )
    print_line(
        f"Background IoU {scores['background_iou']:.3f}. False positives on "
        f"{empty_tiles['marked']} of {empty_tiles['count']} empty tiles."
    )


def _describe_test_set(scores: dict[str, Any]) -> str:
    if scores["is_test"] is None:
        return "The model does not record its training images, so this test set may include them."
    if not scores["is_test"]:
        return "This is not a test: these are training images, so other sheets will score lower."
    if scores["training_images"]:
        return f"Excluded the {scores['training_images']} images that the model was trained on."
    return "Scores on images that are not in the training set:"


def _print_fields(fields: dict[str, Any], indent: str = "") -> None:
    for key, value in fields.items():
        label = f"{indent}{key.replace('_', ' ')}:"
        value_text = f"{value:.4g}" if isinstance(value, float) else value
        if isinstance(value, dict):
            print_line(label)
            _print_fields(value, indent + "  ")
        elif isinstance(value, list):
            print_line(f"{label} {', '.join(map(str, value)) or 'none'}")
        else:
            print_line(f"{label} {'not recorded' if value is None else value_text}")


@click.command(cls=Command, epilog="mapsam-edge info roads.mapsam")
@click.argument("bundle")
@options.json_option
def info(bundle: str, as_json: bool) -> None:
    """Show the contents of a bundle, and which backends work on this computer."""
    fields = mapsam_edge.info(bundle)
    if as_json:
        print_line(json.dumps(fields))
        return
    for backend_name, check_result in fields["backends"].items():
        status_text = "works, on" if check_result["works"] else "no, as"
        fields["backends"][backend_name] = f"{status_text} {check_result['detail']}"
    del fields["feature"]  # A duplicate of the first item of "features"
    _print_fields(fields)


@click.command(cls=Command, epilog="mapsam-edge bench --engine roads.mapsam")
@options.engine_option
@options.backend_options
@options.json_option
def bench(engine: str, as_json: bool, **kwargs: Any) -> None:
    """Measure the speed of a bundle on this computer."""
    segmenter = open_segmenter(engine, kwargs, quiet=True)
    processing_started.set()
    timings = mapsam_edge.bench(segmenter)
    if as_json:
        print_line(json.dumps(timings))
    else:
        _print_fields(timings)
