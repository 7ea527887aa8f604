"""The commands that run an HTTP server: studio, serve."""

from typing import Any

import click

import mapsam_edge
from mapsam_edge.cli import options
from mapsam_edge.cli.command import Command
from mapsam_edge.cli.console import print_line, print_progress

_host_option = click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Listen on this address, with a token. [default: localhost]",
)
_token_option = click.option(
    "--token",
    envvar="MAPSAM_EDGE_TOKEN",
    metavar="SECRET",
    help="The access token; also MAPSAM_EDGE_TOKEN. [default: generated if required]",
)


@click.command(cls=Command, epilog="mapsam-edge studio scans/")
@click.argument("scans")
@click.option("--project", metavar="DIR", help="The project directory. [default: ./<scans>.studio]")
@click.option("--port", type=int, help="The port to listen on. [default: 8765, or any free port]")
@click.option("--browser/--no-browser", default=True, help="Open the URL in a browser.")
@_host_option
@_token_option
def studio(**kwargs: Any) -> None:
    """Label scans, train a model and review its results, in your browser."""
    mapsam_edge.studio(
        **kwargs,
        stop=options.create_stop_event(),
        say=print_line,
        on_ready=lambda url: print_progress(f"The studio is at {url} until you press Ctrl-C here."),
    )


@click.command(cls=Command, epilog="mapsam-edge serve --engine roads.mapsam")
@options.engine_option
@click.option("--port", default=8080, show_default=True, help="The port to listen on.")
@_host_option
@_token_option
@options.backend_options
def serve(engine: str, **kwargs: Any) -> None:
    """Serve predictions over HTTP, one image per request."""
    mapsam_edge.serve(
        options.open_segmenter(engine, options.pop_backend_options(kwargs), quiet=False),
        **kwargs,
        stop=options.create_stop_event(),
        on_ready=lambda url: print_progress(f"Listening at {url} until you press Ctrl-C."),
    )
