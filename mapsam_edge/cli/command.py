"""Option parsing and help formatting common to all commands."""

import logging
import sys
from typing import Any

import click
from click.core import ParameterSource


class ResearchOption(click.Option):
    """An option that most users never need. `--help` lists these in a separate section."""


class Command(click.Command):
    """`epilog` is an example command line. `requires` maps an option to its prerequisite."""

    def __init__(self, *args: Any, requires: dict[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prerequisites = requires or {}
        self.params.append(create_verbose_option())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click would silently keep only the last value of a repeated option.
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option in occurrences:
            takes_value = isinstance(option, click.Option) and not option.is_flag
            if takes_value and not option.multiple and occurrences.count(option) > 1:
                raise click.UsageError(f"{option.opts[-1]} must be passed only once.", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        flags = {parameter.name: parameter.opts[-1] for parameter in self.params}
        for option_name, prerequisite in self._prerequisites.items():
            is_explicit = ctx.get_parameter_source(option_name) is ParameterSource.COMMANDLINE
            if is_explicit and not ctx.params[prerequisite] and not ctx.params.get("as_json"):
                click.echo(f"{flags[option_name]} has no effect without {flags[prerequisite]}.")
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            heading = "Research options" if isinstance(parameter, ResearchOption) else "Options"
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(heading, []).append(row)
        for heading, rows in sorted(sections.items()):
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  {self.epilog}\n")


def create_verbose_option() -> click.Option:
    return click.Option(
        ["--verbose"],
        is_flag=True,
        expose_value=False,
        callback=_enable_debug_logging,
        help="Show the traceback of any failure.",
    )


def _enable_debug_logging(ctx: click.Context, parameter: click.Parameter, is_verbose: bool) -> None:
    logger = logging.getLogger("mapsam_edge")
    if is_verbose and not logger.handlers:
        logger.addHandler(logging.StreamHandler(sys.stderr))
        logger.setLevel(logging.DEBUG)
