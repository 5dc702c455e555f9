"""The benchmarks are not run here, but they must keep up with the code that they measure."""

from importlib import import_module
from pathlib import Path

from benchmarks import __main__ as runner
from benchmarks import fleets, packing, philly
from dunnage.engine.planners.scheduler import plan_all_placements
from dunnage_schemas.proposals import Place

# They need Nova's environment, and the solver.
APART = {"nova_pass", "consolidation"}


def test_every_benchmark_imports_and_make_bench_finds_what_it_runs():
    names = {path.stem for path in Path(runner.__file__).parent.glob("[a-z]*.py")}
    modules = {name: import_module(f"benchmarks.{name}") for name in names - APART}
    assert set(runner.NAMES) <= names
    assert all(callable(modules[name].measure) for name in set(runner.NAMES) - APART)


def test_the_mixed_workloads_all_fit_the_mixed_fleet():
    state = fleets.state_of(fleets.nodes(200), fleets.Services().workloads(200))
    assert [type(action) for action in plan_all_placements(state, fleets.NOW).actions] == [Place] * 200


def test_philly_gives_each_tenant_whole_nodes_and_makes_gangs_of_large_jobs():
    jobs = [philly.Job(0, 600, 12, "a"), philly.Job(50, 100, 8, "b"), philly.Job(100, 100, 8, "b")]
    assert philly.guarantees(jobs, 0.5) == {"a": 144, "b": 32}
    fixed, shared = (philly.run(jobs, {"a": 24, "b": 8}, borrowing)[0] for borrowing in (False, True))
    assert (fixed.tenants["b"].waiting.max, shared.tenants["b"].waiting.max) == (50, 0)
    assert [stay.workload.gang.min for stay in philly.stays_of(jobs[:1], preempts=False)] == [2, 2]


def test_the_packing_benchmark_fills_its_hosts_without_overloading_any():
    assert 90 < packing.vms("alike", "pack", 0).allocated["cpu"] <= 100
