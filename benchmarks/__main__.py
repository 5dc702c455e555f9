"""Runs the benchmarks one after another, and prints their tables. The machine should be otherwise idle."""

import argparse
import os
import platform
from importlib import import_module
from pathlib import Path

from benchmarks.report import show

NAMES = (
    "binding",
    "preemption",
    "nova",
    "throughput",
    "durability",
    "latency",
    "scale",
    "planners",
    "capacity",
    "growth",
    "consolidation",
    "takeover",
    "sweep",
    "packing",
    "dlrm",
    "philly",
)
# The option that names each benchmark's input, where it cannot run without one.
NEEDS = {"packing": "data", "dlrm": "dlrm", "philly": "philly"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, help="the folder with the openb trace, which `packing` needs")
    parser.add_argument(
        "--vectorpack", type=Path, help="the folder with Vectorpack's instances, for `growth`"
    )
    parser.add_argument("--dlrm", type=Path, help="the file with the DLRM trace, which `dlrm` needs")
    parser.add_argument("--philly", type=Path, help="the file with the Philly trace, which `philly` needs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark named {min(unknown)}")
    for name, option in NEEDS.items():
        if name in options.names and not getattr(options, option):
            parser.error(f"{name} needs --{option}")
    for folder in (options.data, options.vectorpack):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    for file in (options.dlrm, options.philly):
        if file and not file.is_file():
            parser.error(f"{file} is not a file")
    inputs = {
        "packing": [options.data],
        "growth": [options.vectorpack],
        "dlrm": [options.dlrm],
        "philly": [options.philly],
    }
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].lstrip("\t: ")
    print(f"{os.cpu_count()} cores of {model or platform.machine()}, Python {platform.python_version()}")
    for name in options.names or NAMES:
        if name in NEEDS and not getattr(options, NEEDS[name]):
            print(f"\nThe {name} benchmark was not run, since it needs --{NEEDS[name]}.")
        else:
            jobs = {"jobs": os.cpu_count()} if name == "packing" else {}
            show(import_module(f"benchmarks.{name}").measure(*inputs.get(name, ()), **jobs))


if __name__ == "__main__":
    main()
