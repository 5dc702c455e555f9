"""The `dunnage` command. Exit status: 0 done, 1 failed, 2 bad input."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from importlib.resources import files
from io import TextIOWrapper
from typing import Annotated

from typer import Context, Exit, Option, Typer

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.options import Config, FleetName
from dunnage.cli.base.terminal import plain
from dunnage.engine.model.errors import StepFailed, UnknownStep
from dunnage.engine.rules import Invalid
from dunnage.files.errors import BadFile, BadValue

# Each module of `commands`, with its heading in the help and its commands.
_COMMANDS = {
    "serve": ("Run", ("demo", "up", "run")),
    "status": ("Use", ("status",)),
    "apply": ("Use", ("apply",)),
    "get": ("Use", ("get", "describe")),
    "read": ("Use", ("explain", "export")),
    "drain": ("Operate", ("cordon", "uncordon", "drain", "undrain")),
    "operate": ("Operate", ("move", "cancel", "pause", "resume", "confirm")),
    "maintain": ("Operate", ("maintain",)),
    "dead": ("Operate", ("dead", "resend")),
    "backup": ("Operate", ("backup", "restore", "recover")),
    "events": ("Use", ("events",)),
    "replay": ("Operate", ("replay",)),
    "check": ("Without servers", ("check",)),
    "capacity": ("Use", ("capacity",)),
    "plan": ("Without servers", ("plan",)),
    "simulate": ("Without servers", ("simulate",)),
    "release": ("Without servers", ("release",)),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dunnage {version('dunnage')}")
        raise Exit


def _before_command(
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
    # Imported here, so that `--help` does not load the engine.
    from dunnage.cli.config.plugins import load_plugins

    load_plugins()


def _app(arguments: Sequence[str]) -> Typer:
    """Imports only the command that is asked for, since the engine and the servers' clients load slowly."""
    app = Typer(
        callback=_before_command,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    asked = [module for module, (_, names) in _COMMANDS.items() if arguments and arguments[0] in names]
    for module in asked or _COMMANDS:
        panel, names = _COMMANDS[module]
        if set(arguments).isdisjoint(names):
            summaries = _docstrings(module)
            for name in names:
                app.command(name, help=summaries[name], rich_help_panel=panel)(lambda: None)
        else:
            with _hiding("aiohttp"):
                loaded = import_module(f"dunnage.cli.commands.{module}")
            for name in names:
                app.command(rich_help_panel=panel)(getattr(loaded, name))
    return app


def _docstrings(module: str) -> dict[str, str | None]:
    """Reads the docstrings of a module's functions without importing it, for the list of commands."""
    tree = ast.parse(files("dunnage.cli.commands").joinpath(f"{module}.py").read_bytes())
    return {node.name: ast.get_docstring(node) for node in tree.body if isinstance(node, ast.FunctionDef)}


@contextmanager
def _hiding(package: str) -> Iterator[None]:
    """Makes a package seem not to be installed.

    nats-py loads aiohttp wherever the extra for Kubernetes has brought it, for WebSockets that we do not use.
    """
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


def _words() -> list[str]:
    """The arguments, or the words that a shell wants completed."""
    if "_DUNNAGE_COMPLETE" in os.environ:
        return (os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")).split()[1:]
    return sys.argv[1:]


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # A name that the locale cannot show is escaped, as it is on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _app(_words())(prog_name="dunnage")
    except (BadInput, BadFile, BadValue, Failure, Invalid, StepFailed, UnknownStep) as error:
        first, *details = error.args if isinstance(error, Failure) else [error]
        details = list(error.details) if isinstance(error, BadFile) else details
        print(f"error: {plain(first)}", *(f"  {plain(line)}" for line in details), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput | BadFile | BadValue | Invalid) else 1)
