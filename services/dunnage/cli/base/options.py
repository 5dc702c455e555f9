"""Defines the options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Format(StrEnum):
    table = "table"
    json = "json"


WAIT_SECONDS = 3600.0
MOMENT = "TIME|REVISION"
Config = Annotated[Path | None, Option("--config", "-c", help="A settings file.", metavar="FILE")]
FleetName = Annotated[
    str | None, Option("--fleet", help="The fleet, where there are several.", metavar="NAME")
]
Output = Annotated[Format, Option("--output", "-o", help="A table for people, or JSON for programs.")]
Timeout = Annotated[float, Option(min=0.1, max=1e7, help="How long to wait, in seconds.")]
AtOnce = Annotated[
    int | None, Option(min=1, max=1_000_000, help="The most nodes in one wave of a maintenance.", metavar="N")
]
Cold = Annotated[bool, Option("--cold", help="Move stopped workloads too.")]
FleetPath = Annotated[
    Path | None, Argument(help="A fleet file, YAML or JSON; - for standard input.", metavar="FILE")
]
LogFile = Annotated[
    Path | None,
    Argument(
        help="An exported log or a backup, in place of the servers; - for standard input.", metavar="FILE"
    ),
]
NodeTables = Annotated[list[Path] | None, Option("--nodes", help="A CSV file of nodes.", metavar="CSV")]
WorkloadTables = Annotated[
    list[Path] | None, Option("--workloads", help="A CSV file of workloads.", metavar="CSV")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", help="What a title in a CSV file stands for. Repeatable.", metavar="TITLE=COLUMN"),
]
Kubeconfig = Annotated[str | None, Option(help="The kubeconfig of a Kubernetes cluster.", metavar="FILE")]
KubeContext = Annotated[
    str | None,
    Option("--context", help="A context of the kubeconfig, if not the current one.", metavar="NAME"),
]
PolicyPath = Annotated[
    Path | None, Option(help="A policy file, in place of the fleet's own.", metavar="FILE")
]
Cloud = Annotated[
    str | None, Option(help="Read this OpenStack cloud of clouds.yaml; envvars for OS_*.", metavar="NAME")
]
