"""The commands that create or process results: infer, vectorise, report, merge."""

import sys
from typing import Any

import click
from click import Choice, option

import mapsam_edge
from mapsam_edge.cli import console, options
from mapsam_edge.cli.command import Command
from mapsam_edge.cli.console import ExitStatus, print_error, print_line, show_progress

_GEOMETRY_TYPES = Choice(["auto", "lines", "polygons"])
_VECTOR_OPTION_NAMES = ["vector_format", *options.POSTPROCESSING_NAMES]
_vector_format_option = option(
    "--vector-format",
    type=Choice(["gpkg", "geojson"]),
    default="gpkg",
    help="GeoPackage, or GeoJSON in WGS 84.",
)
_transformation_option = option(
    "--transformation",
    type=Choice(["order1", "order2", "order3", "spline"]),
    help="The transform to fit to control points. [default: the highest supported order]",
)
_overwrite_option = option("--overwrite", is_flag=True, help="Replace results, even if edited.")


@click.command(
    cls=Command,
    requires={"settle": "watch", **dict.fromkeys(_VECTOR_OPTION_NAMES, "vectors")},
    epilog="mapsam-edge infer --engine roads.mapsam scans/ -o results/ --vectors lines",
)
@click.argument("inputs", nargs=-1, required=True)
@option(
    "--engine",
    "engines",
    required=True,
    multiple=True,
    metavar="BUNDLE",
    help="The model. Repeat the option for multiple models.",
)
@option("-o", "--output", required=True, metavar="DIR", help="The output directory.")
@option(
    "--vectors",
    type=_GEOMETRY_TYPES,
    multiple=True,
    help="Also write centre lines or polygons; auto uses the labels' type. Repeatable.",
)
@_vector_format_option
@options.postprocessing_options
@option("--probabilities", is_flag=True, help="Also write the probabilities.")
@option("--previews/--no-previews", default=True, help="Write the images for the report.")
@option("--area", metavar="FILE", help="Polygons or a mask of the area of interest.")
@options.area_layer_option
@option("--own-frame", is_flag=True, help="--area is a sheet index: use each sheet's own polygon.")
@options.crs_option
@_transformation_option
@options.ppi_option
@option("--scale", type=float, metavar="FACTOR", help="Resample the sheets by this factor.")
@option("--match-ground", is_flag=True, help="Match the model's metres per pixel, not its ppi.")
@options.white_level_option
@options.overlap_option
@_overwrite_option
@option(
    "--keep-earlier",
    is_flag=True,
    help="A reused file name is a different sheet, not a rescan. [default: with --watch]",
)
@option("--watch", is_flag=True, help="Keep watching the directories for new sheets.")
@option(
    "--settle",
    default=5.0,
    metavar="SECONDS",
    show_default=True,
    help="How long a watched file must stay unchanged.",
)
@option("--scheduler", metavar="ADDRESS", help="The address of a Dask scheduler to run on.")
@options.backend_options
@options.json_option
def infer(
    engines: tuple[str, ...], watch: bool, settle: float, as_json: bool, **kwargs: Any
) -> None:
    """Segment sheets, directories or IIIF URLs. Results that are up to date are skipped."""
    scheduler, backend_kwargs = kwargs.pop("scheduler"), options.pop_backend_options(kwargs)
    summary = console.RunSummary(as_json, is_watching=watch)
    kwargs |= {"on_left_out": summary.add_exclusion, "on_result": summary.add_result}
    stop_event = options.create_stop_event() if watch else None
    if not scheduler:
        kwargs["engines"] = [
            options.open_segmenter(engine, backend_kwargs, as_json) for engine in engines
        ]
    elif watch:
        raise click.UsageError("--watch only runs locally; omit --scheduler.")
    elif backend_kwargs.pop("base"):
        raise click.UsageError("--scheduler runs only bundles; omit --base.")
    else:
        kwargs |= {"engines": engines, "scheduler": scheduler, **backend_kwargs}
    if stop_event:
        mapsam_edge.watch(**kwargs, stop=stop_event, settle=settle)
    else:
        with show_progress(as_json) as on_progress:
            mapsam_edge.infer(**kwargs, processes=True, progress=on_progress)
    summary.print_totals()
    if summary.status_counts["failed"] and not watch:
        sys.exit(ExitStatus.FAILED)


@click.command(
    cls=Command, epilog="mapsam-edge vectorise results/a.tif.roads.mask.tif --vectors lines"
)
@click.argument("mask")
@option(
    "--vectors",
    type=_GEOMETRY_TYPES,
    required=True,
    multiple=True,
    help="Centre lines or polygons. Repeat the option for both.",
)
@_vector_format_option
@options.postprocessing_options
@option("--sheet", metavar="FILE", help="The scan to take the georeferencing from.")
@options.crs_option
@_transformation_option
@option("-o", "--output", metavar="FILE", help="The file to write. [default: next to the mask]")
@_overwrite_option
def vectorise(vectors: tuple[str, ...], **kwargs: Any) -> None:
    """Vectorise a saved mask, without running the network."""
    if len(set(vectors)) > 1 and kwargs["output"]:
        raise click.UsageError("-o names one file; pass --vectors once, or omit -o.")
    for geometry_type in dict.fromkeys(vectors):
        console.print_progress(f"Wrote {mapsam_edge.vectorise(vectors=geometry_type, **kwargs)}.")


@click.command(cls=Command, requires={"top": "tiles"}, epilog="mapsam-edge report results/")
@click.argument("results_directory", metavar="RESULTS")
@option("--tiles", metavar="DIR", help="Export uncertain windows to DIR, for labelling.")
@option(
    "--top",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="The number of sheets to export tiles from.",
)
def report(results_directory: str, tiles: str | None, top: int) -> None:
    """Write an HTML and a CSV report of the results, ranked by review priority."""
    with show_progress() as progress:
        summary = mapsam_edge.report(results_directory, tiles=tiles, top=top, progress=progress)
    waiting_text = f", {summary.waiting} waiting" if summary.waiting else ""
    print_line(f"{summary.done} done, {summary.failed} failed{waiting_text}. Open {summary.page}.")
    if summary.is_interrupted:
        print_line("A run has not finished; if it was interrupted, the same command resumes it.")
    if tiles:
        print_line(f"Wrote {summary.tiles} new tiles to {tiles}.")
    for error_message in summary.problems:
        print_error(error_message)
    if summary.problems:
        sys.exit(ExitStatus.FAILED)


@click.command(cls=Command, epilog="mapsam-edge merge results/ -o roads.gpkg")
@click.argument("results")
@option("-o", "--output", required=True, metavar="FILE", help="The GeoPackage to write.")
@option("--only", multiple=True, metavar="PATTERN", help='A sheet name pattern, such as "*1860*".')
@option(
    "--vectors",
    type=_GEOMETRY_TYPES,
    default="auto",
    help="The geometry type to merge. [default: the results' type]",
)
@option("--crs", metavar="EPSG:NNNN", help="The layers' CRS. [default: the most common CRS]")
@option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
def merge(**kwargs: Any) -> None:
    """Merge the results of all sheets into one layer for each feature."""
    with show_progress() as on_progress:
        result = mapsam_edge.merge(**kwargs, progress=on_progress)
    for line in [*(f"Left out {message}" for message in result.left_out), *result.notes]:
        print_line(line)
    for error_message in result.failed:
        print_error(error_message)
    for layer_totals in result.layers:
        print_line(str(layer_totals))
    print_line(f"Wrote {result.path}.")
    if result.failed:
        sys.exit(ExitStatus.FAILED)
