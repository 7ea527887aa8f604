"""The commands that create a model: train, export, distil."""

import json
from typing import Any

import click
from click import Choice, option

import mapsam_edge
from mapsam_edge.cli import options
from mapsam_edge.cli.command import Command
from mapsam_edge.cli.console import print_line, print_progress, show_progress
from mapsam_edge.cli.options import research_option

_feature_option = option(
    "--feature",
    multiple=True,
    metavar="NAME",
    help="The feature's name, used in the names of results. Repeatable.",
)
_tile_size_option = research_option(
    "--tile-size", type=int, metavar="PX", help="The size of a tile. [default: 224]"
)
_target_option = option(
    "--target", type=Choice(["tensorrt", "tensorrt-rtx"]), help="Also build engines."
)
_arch_option = option(
    "--arch", type=int, metavar="NN", help="The GPU's compute capability, such as 89."
)


def _parse_taps(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(layer) - 1 for layer in text.split(",")]
    except ValueError as error:
        raise click.BadParameter(f"got {text!r}; pass layer numbers such as 1,5,9,12") from error


@click.command(
    cls=Command, epilog="mapsam-edge train labels/ --sheets scans/ -o roads.mapsam --feature roads"
)
@click.argument("data", nargs=-1, required=True)
@option(
    "-o",
    "--output",
    required=True,
    metavar="MODEL",
    help="NAME.mapsam for a fast bundle (in 3 minutes by default), or NAME.pt for MapSAM.",
)
@option("--sheets", multiple=True, metavar="PATH", help="Unlabelled scans to train on as well.")
@options.training_options
@_feature_option
@options.label_options
@option("--validation", metavar="DATA", help="The validation set. [default: the val split]")
@option(
    "--working-scale",
    type=float,
    metavar="1|0.5|0.25",
    help="The scale of the network's input relative to the scans. [default: from the labels]",
)
@option("--from", "start_from", metavar="MODEL", help="Continue from this bundle or checkpoint.")
@option("--backbone", metavar="FILE", help="ResNet-18's weights, instead of the download.")
@option(
    "--samples/--no-samples",
    "keep_samples",
    default=False,
    help="Store up to 32 tiles of your maps in a checkpoint, for export on another computer.",
)
@options.base_option
@research_option(
    "--preset",
    type=Choice(["default", "paper"]),
    default="default",
    help="The hyperparameters: tuned defaults, or the MapSAM paper's.",
)
@_tile_size_option
@research_option("--input-size", type=int, metavar="PX", help="The size that tiles are resized to.")
@research_option("--rank", type=int, help="DoRA's rank; 0 disables DoRA.")
@research_option(
    "--taps",
    callback=_parse_taps,
    metavar="LAYERS",
    help="The encoder layers to generate prompts from. [default: 1,5,9,12]",
)
@research_option(
    "--target-embedding/--no-target-embedding",
    default=None,
    help="Pass the feature's mean embedding to the decoder.",
)
@research_option(
    "--masked-attention", type=Choice(["paper", "released", "off"]), help="The masking variant."
)
@research_option("--batch", type=int, help="The batch size, in tiles.")
@research_option("--learning-rate", type=float, help="AdamW's peak learning rate.")
def train(**kwargs: Any) -> None:
    """Train a model on labelled tiles or sheets."""
    with show_progress() as on_progress:
        result = mapsam_edge.train(**kwargs, progress=on_progress, say=print_line)
    print_line(f"Wrote {result.checkpoint} after {result.steps} steps; see {result.plot}.")


@click.command(cls=Command, epilog="mapsam-edge export roads.pt")
@click.argument("checkpoint")
@option(
    "-o",
    "--output",
    metavar="BUNDLE",
    help="The bundle to write. [default: the checkpoint's name, with .mapsam]",
)
@options.base_option
@option("--samples", multiple=True, metavar="PATH", help="Real sheets or tiles to calibrate INT8.")
@_feature_option
@option("--ppi", type=float, help="The resolution of the training scans, in pixels per inch.")
@option(
    "--input-size",
    type=int,
    metavar="PX",
    help="For the MapSAM authors' checkpoints. [default: from config.txt, or 512]",
)
@_tile_size_option
@_target_option
@_arch_option
def export(**kwargs: Any) -> None:
    """Convert a checkpoint to a bundle that runs without PyTorch."""
    print_line(f"Wrote {mapsam_edge.export(**kwargs, say=print_progress).path}.")


@click.command(cls=Command, epilog="mapsam-edge distil --engine roads.mapsam scans/ -o fast.mapsam")
@click.argument("sheets", nargs=-1, required=True)
@options.engine_option
@option("-o", "--output", required=True, metavar="BUNDLE", help="The student to write.")
@options.training_options
@option("--labelled", metavar="DATA", help="Additional labels, in a layout that `train` reads.")
@options.white_level_option
@_target_option
@_arch_option
@options.backend_options
@options.json_option
def distil(engine: str, as_json: bool, **kwargs: Any) -> None:
    """Distil a model into a small, much faster network, on your unlabelled sheets."""
    run_distillation = mapsam_edge.distil  # Report a missing extra before the teacher loads.
    teacher = options.open_segmenter(engine, options.pop_backend_options(kwargs), as_json)
    with show_progress(as_json) as on_progress:
        result = run_distillation(teacher, **kwargs, progress=on_progress)
    if as_json:
        print_line(json.dumps(result))
        return
    for error_message in result["unusable_sheets"]:
        print_line(f"Left out {error_message}")
    print_line(f"On held-out patches, student and teacher agree at IoU {result['agreement']:.3f}.")
    for model_role in ("teacher", "student"):
        iou, throughput = result[model_role]["iou"], result[model_role]["megapixels_per_second"]
        iou_text = "" if iou is None else f", IoU {iou:.3f} against labels"
        print_line(f"  {model_role}: {throughput:.3g} megapixels/s{iou_text}")
    print_line(f"Wrote {result['bundle']}; {result['picture']} shows their differences.")
