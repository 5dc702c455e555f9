"""The `dunnage` command. Exit status: 0 done, 1 failed, 2 bad input."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

from typer import Context, Exit, Option, Typer

from dunnage.cli.commands import apply, operate, plan, read, serve
from dunnage.cli.errors import BadInput, Failure
from dunnage.cli.options import Config, FleetName
from dunnage.cli.plugins import load_plugins
from dunnage.cli.terminal import plain
from dunnage.engine.steps.catalog import UnknownStep
from dunnage.files.errors import BadFile
from dunnage.runtime.telemetry import configure_logging

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for panel, commands in {
    "Run": (serve.demo, serve.up, serve.run),
    "Use": (apply.apply, read.get, read.explain, read.export),
    "Operate": (operate.drain, operate.undrain, operate.move, operate.cancel, operate.pause, operate.resume),
    "Without servers": (plan.plan,),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dunnage {version('dunnage')}")
        raise Exit


@app.callback()
def _before(
    context: Context,
    config: Config = None,
    fleet: FleetName = None,
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An event-driven placement control plane for fleets of VMs and pods."""
    given = {name: value for name, value in {"config": config, "fleet": fleet}.items() if value is not None}
    context.default_map = {context.invoked_subcommand or "": given}
    configure_logging(logging.WARNING)
    load_plugins()


def main() -> None:
    try:
        app()
    except (BadInput, BadFile, Failure, UnknownStep) as error:
        first, *details = error.args if isinstance(error, Failure) else [error]
        print(f"error: {plain(first)}", *(f"  {plain(line)}" for line in details), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput | BadFile) else 1)
