"""The command-line interface. Each command is a thin wrapper around a public function."""

import logging
import signal
import sys
from typing import Any

import click

from mapsam_edge.cli import diagnostic_commands, inference_commands, model_commands, server_commands
from mapsam_edge.cli.command import create_verbose_option
from mapsam_edge.cli.console import ExitStatus, print_error, processing_started
from mapsam_runtime.errors import to_user_error

_COMMANDS_IN_WORKFLOW_ORDER = (
    server_commands.studio,
    model_commands.train,
    model_commands.export,
    diagnostic_commands.evaluate,
    model_commands.distil,
    inference_commands.infer,
    inference_commands.report,
    inference_commands.merge,
    inference_commands.vectorise,
    server_commands.serve,
    diagnostic_commands.info,
    diagnostic_commands.bench,
)


class _CommandGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands, in the order of use"):
            for command in _COMMANDS_IN_WORKFLOW_ORDER:
                formatter.write(f"  {command.name:11}{command.get_short_help_str(85)}\n")
                formatter.write(f"  {'':11}  {command.epilog}\n")

    def invoke(self, ctx: click.Context) -> Any:
        processing_started.clear()
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise  # Click handles these exceptions.
        except KeyboardInterrupt:
            click.echo("Interrupted; run the same command to resume.", err=True)
            sys.exit(ExitStatus.INTERRUPTED)
        except Exception as error:
            logging.getLogger("mapsam_edge").debug("The command failed", exc_info=error)
            print_error(str(to_user_error(error)))
            sys.exit(ExitStatus.FAILED if processing_started.is_set() else ExitStatus.NOT_STARTED)


@click.group(
    cls=_CommandGroup,
    commands=_COMMANDS_IN_WORKFLOW_ORDER,
    params=[create_verbose_option()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="mapsam-edge")
def main() -> None:
    """Segment features such as roads, railways and vineyards in scanned historical maps."""
    # On Windows, redirected output uses a code page that lacks most characters.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
