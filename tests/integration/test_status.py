"""`dunnage status` on real servers."""

import asyncio

import pytest
import structlog
from nats.js import api

from dunnage.cli.local.servers import free_port
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.metrics import health
from dunnage.runtime.metrics.health import Replica
from dunnage.runtime.store import mirror
from dunnage_schemas.inbound import PauseRequest
from tests.support.fleets import nodes, workload
from tests.support.live import all_decided, eventually


@pytest.fixture
def status(live, cli, monkeypatch):
    monkeypatch.setattr(mirror, "log", structlog.wrap_logger(structlog.ReturnLogger()))
    for name, value in live.environment().items():
        monkeypatch.setenv(name, value)
    return lambda *more, **how: asyncio.to_thread(cli, "status", "-c", live.settings, *more, **how)


async def comes_to(live, test):
    async def passed():
        found = await health.check_health(live.fleet, await live.state())
        return found if test(found) else None

    return await eventually(passed)


async def test_it_lists_each_replica_and_is_unhealthy_once_a_needed_worker_is_gone(live, status):
    live.configure(modes={"descheduler": "off", "overcommit": "off", "packleft": "off"})
    await live.start("ledger")
    stop = await live.start("ledger", "scheduler")
    await live.publish(nodes(2), workload("a"), workload("big", 99), PauseRequest())
    await live.until(all_decided(2))
    await comes_to(live, lambda found: sum(one.ready and not one.behind for one in found.workers) == 3)
    await comes_to(live, lambda found: found.healthy)

    told = (await status("-o", "json")).json
    assert sorted((one["worker"], one["role"]) for one in told["workers"]) == [
        ("ledger", "leading"),
        ("ledger", "standby"),
        ("scheduler", "active"),
    ]
    assert (told["missing"], told["inbox"]["waiting"], len(told["warnings"])) == (["autoscaler"], 0, 2)
    assert {"nodes": 2, "workloads": 2, "unschedulable": 1, "paused": True}.items() <= told[
        "activity"
    ].items()

    await stop()
    assert "problem: no scheduler is running" in (await status(status=1)).out


async def test_a_worker_that_keeps_crashing_is_a_problem_and_one_without_work_is_idle(live, monkeypatch):
    monkeypatch.setattr(FleetContext, "submit", lambda *_, **__: 1 / 0)
    await live.start("ledger", "overcommit", "watcher")
    found = await comes_to(live, lambda found: "failed with ZeroDivisionError" in str(found.problems))
    assert [one.role for one in found.workers if one.worker == "watcher"] == ["idle"]


async def test_with_no_worker_the_inbox_is_seen_to_back_up(live, status, monkeypatch):
    monkeypatch.setattr(health, "MAX_WAIT_SECONDS", -1)
    await live.fleet.inbox.publish(nodes(3))
    told = (await status("-o", "json", status=1)).json
    assert (told["missing"], told["inbox"]["waiting"]) == (["ledger", "scheduler"], 3)
    assert "has waited in the inbox" in told["problems"][-1]


@pytest.mark.parametrize(
    ("variable", "scheme", "problem"),
    [
        ("DUNNAGE_REDIS_URL", "redis", "Redis cannot be read"),
        ("DUNNAGE_NATS_URL", "nats", "cannot reach NATS"),
    ],
)
async def test_a_server_that_is_away_is_a_problem_in_the_json(status, monkeypatch, variable, scheme, problem):
    monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{free_port()}")
    assert problem in (await status("-o", "json", status=1)).json["problems"][-1]


@pytest.mark.parametrize(
    ("replicas", "serious"),
    [
        ([("leading", True, 0), ("standby", False, 0)], [False]),
        ([("leading", True, 0), ("standby", True, 10**6)], [False]),
        ([("leading", True, 10**6)], [True]),
        ([("standby", True, 0)], [True]),
        ([("active", False, 0)], [True]),
    ],
)
def test_a_replica_in_trouble_is_a_problem_only_if_the_work_suffers(replicas, serious):
    listed = [Replica("ledger", "host:1", "act", *one) for one in replicas]
    assert [one for one, _ in health._of_workers(listed, {})] == serious


@pytest.mark.parametrize(
    ("version", "settings", "warning"),
    [
        ((2, 9, 10), {}, "cannot sync each write to disk"),
        ((2, 15, 1), {"storage": api.StorageType.MEMORY}, "before they are on disk"),
        ((2, 15, 1), {"persist_mode": api.PersistMode.ASYNC}, "before they are on disk"),
        ((2, 10, 27), {"num_replicas": 3}, "one fact at a time"),
    ],
)
def test_it_warns_of_a_log_that_cannot_sync_or_take_batches(version, settings, warning):
    [(serious, text)] = health._of_log(version, api.StreamConfig(**settings))
    assert (serious, warning in text) == (False, True)
    assert not list(health._of_log((2, 15, 1), api.StreamConfig(num_replicas=3, allow_atomic=True)))
