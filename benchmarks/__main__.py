"""Runs the benchmarks one after another, and prints their tables. The machine should be otherwise idle."""

import argparse
import os
import platform
from importlib import import_module
from pathlib import Path

from benchmarks.report import show

NAMES = (
    "binding",
    "nova",
    "throughput",
    "durability",
    "latency",
    "scale",
    "planners",
    "consolidation",
    "takeover",
    "sweep",
    "packing",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, help="the folder with the openb trace, which `packing` needs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark named {min(unknown)}")
    if "packing" in options.names and not options.data:
        parser.error("packing needs --data")
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].lstrip("\t: ")
    print(f"{os.cpu_count()} cores of {model or platform.machine()}, Python {platform.python_version()}")
    for name in options.names or NAMES:
        measure = import_module(f"benchmarks.{name}").measure
        if name != "packing":
            show(measure())
        elif options.data:
            show(measure(options.data, jobs=os.cpu_count()))
        else:
            print("\nThe packing benchmark was not run, since it needs --data.")


if __name__ == "__main__":
    main()
