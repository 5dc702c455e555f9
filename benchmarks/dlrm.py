"""Node-hours on the DLRM trace of Alibaba's public cluster data: pack, spread and the lower bound.

The trace is disaggregated_DLRM_trace.csv of cluster-trace-gpu-v2025, in github.com/alibaba/clusterdata.
"""

import sys
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from dunnage.cli.base.terminal import warn
from dunnage.cli.output.comparison import print_comparison, with_progress
from dunnage.files.documents import read_document
from dunnage.files.errors import BadFile
from dunnage.files.fleet import read_fleet
from dunnage.files.tables.records import read_trace
from dunnage.simulation.results import Comparison
from dunnage.simulation.run import simulate
from dunnage.simulation.scenario import Timing, last_moment, scenario_of
from dunnage.simulation.summary import rows
from dunnage_schemas.policy import Policy

HERE = Path(__file__).parent


def main(path: Path) -> None:
    trace = read_trace(path, warn=warn)
    if not last_moment(trace):
        raise BadFile(path, "", "it has no start or end after 0")
    timing = Timing(until=last_moment(trace), boot_time=120, move_time=60, interval=300)
    scenario = scenario_of(read_fleet(HERE / "dlrm-fleet.yaml", warn=warn), trace, timing)
    results, times = [], []
    for name in ("pack", "spread"):
        policy, began = read_document(HERE / f"dlrm-{name}.yaml", Policy), time.process_time()
        results.append(with_progress(name, timing, partial(simulate, scenario, name, policy)))
        times.append(f"{name} {time.process_time() - began:.0f} s")
    comparison = Comparison(path.name, len(trace), timing, results)
    print_comparison(comparison, rows(comparison))
    print(f"\nCPU time: {', '.join(times)}.")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    try:
        main(parser.parse_args().trace)
    except BadFile as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
