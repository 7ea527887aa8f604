"""Options that multiple commands share, and helpers that consume their values."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from click import Choice, option

import mapsam_edge
from mapsam_edge.cli.command import ResearchOption
from mapsam_edge.cli.console import print_backend, print_line

if TYPE_CHECKING:
    from mapsam_edge.inference.segmenter import Segmenter

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _combine_options(*decorators: Decorator) -> Decorator:
    def apply_decorators(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


research_option = partial(option, cls=ResearchOption)
engine_option = option("--engine", required=True, metavar="BUNDLE", help="A bundle or checkpoint.")
json_option = option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
base_option = option(
    "--base", metavar="FILE", help="SAM's weights, instead of the download from Hugging Face."
)
white_level_option = option(
    "--white-level", type=float, help="The pixel value of white, if a file is ambiguous."
)
overlap_option = research_option(
    "--overlap", type=int, metavar="PX", help="The overlap between neighbouring tiles."
)
area_layer_option = option(
    "--area-layer", metavar="NAME", help="The layer of --area, in a multi-layer file."
)
crs_option = option(
    "--crs", metavar="EPSG:NNNN", help="The coordinate reference system of sheets that have none."
)
ppi_option = option("--ppi", type=float, help="The sheets' resolution; overrides their metadata.")
backend_options = _combine_options(
    option(
        "--backend",
        default="auto",
        metavar="NAME",
        help="auto, openvino, onnxruntime, onnxruntime-cuda, tensorrt, tensorrt-rtx or torch.",
    ),
    option(
        "--precision",
        default="auto",
        type=Choice(["auto", "fp32", "bf16", "fp16", "int8"]),
        help="The numeric precision. [default: the fastest that passes the check]",
    ),
    option("--threads", type=int, help="CPU threads for the network. [default: all]"),
    base_option,
)
label_options = _combine_options(
    option(
        "--labels",
        metavar="PATH",
        help="Masks, vectors from a GIS, a labelling tool's export, or corrected results.",
    ),
    option("--layer", metavar="NAME", help="The layer of --labels, in a multi-layer file."),
    option(
        "--class",
        "classes",
        multiple=True,
        metavar="NAME",
        help="The label class to use as the feature. Repeat the option to merge classes.",
    ),
    option("--class-field", metavar="FIELD", help="The field that holds each geometry's class."),
    option(
        "--feature-colour",
        type=Choice(["white", "black"]),
        help="The foreground colour of ambiguous masks.",
    ),
    option(
        "--line-width",
        type=float,
        metavar="PX",
        help="The width for vector lines, and the minimum width for lines in masks.",
    ),
    option("--area", metavar="FILE", help="Polygons or a mask of the labelled area."),
    area_layer_option,
    option("--whole-sheet", is_flag=True, help="Sheets are fully labelled, even far from vectors."),
    ppi_option,
    crs_option,
    white_level_option,
)
_POSTPROCESSING_HELP = {
    "min_size": ("PX", "The minimum area of a polygon or hole, or length of an isolated line."),
    "min_confidence": ("0..1", "The minimum confidence of a polygon or a short isolated line."),
    "max_gap": ("PX", "The longest gap in a line to close."),
    "max_neck": ("PX", "Split polygons at necks narrower than this width."),
    "simplify": ("PX", "The maximum distance of a geometry from the mask."),
}
POSTPROCESSING_NAMES = [*_POSTPROCESSING_HELP, "keep_frame"]
postprocessing_options = _combine_options(
    *(
        option(f"--{keyword.replace('_', '-')}", type=float, metavar=unit, help=help_text)
        for keyword, (unit, help_text) in _POSTPROCESSING_HELP.items()
    ),
    option("--keep-frame", is_flag=True, help="Keep lines that resemble a neatline or scale bar."),
)
training_options = _combine_options(
    option("--minutes", type=float, help="The time budget of the whole command."),
    research_option("--steps", type=int, help="A step budget; reproducible on a CPU."),
    research_option("--seed", default=0, show_default=True, help="The random seed."),
    option(
        "--device",
        type=Choice(["auto", "cpu", "cuda"]),
        default="auto",
        help="The device to train on. [default: an NVIDIA GPU, if one is usable]",
    ),
)


def pop_backend_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `backend_options` from `options`, and return them."""
    return {key: options.pop(key) for key in ("backend", "precision", "threads", "base")}


def open_segmenter(engine: str, backend_kwargs: dict[str, Any], quiet: bool) -> "Segmenter":
    segmenter = mapsam_edge.Segmenter(engine, **backend_kwargs)
    if not quiet:
        print_backend(segmenter)
        if backend_kwargs["base"] and segmenter.backend != "torch":
            print_line("--base has no effect on a bundle.")
    return segmenter


def create_stop_event() -> threading.Event:
    """Return an event that is set by SIGINT, SIGTERM or, on Windows, Ctrl-Break."""
    stop_event = threading.Event()
    for signal_name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if signal_number := getattr(signal, signal_name, None):
            signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
