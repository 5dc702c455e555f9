"""`dunnage check`, and the api as an operator runs it."""

import json

from tests.support.api import Client
from tests.support.cortex import manifest, step
from tests.support.live import DUNNAGE, EXAMPLES


async def test_check_tells_files_apart_and_reports_every_fault(live, tmp_path):
    good = await live.run(
        *DUNNAGE, "check", *(EXAMPLES / name for name in ("cortex", "fleet.yaml", "settings.yaml"))
    )
    assert (good.returncode, good.stderr, good.stdout.count("ok: ")) == (0, "", 8)

    items = [manifest("one", filters=[step("no")]), manifest("two", type="x"), manifest("three", more=1)]
    (path := tmp_path / "pipelines.json").write_text(json.dumps({"items": items}, indent=1))
    live.configure(cortex={"pipelines": [str(path)]})
    bad = await live.cli("check", status=2)
    assert [line.split(": ")[0] for line in bad.stderr.splitlines()] == ["warning", "error", "error", "error"]
    assert "ok: the pipeline three loads" in bad.stdout


async def test_run_all_answers_for_an_applied_fleet_and_check_asks_it_without_a_trace(live):
    process = await live.spawn("run", "all").ready()
    url = f"http://127.0.0.1:{process.port}"
    await live.cli("apply", EXAMPLES / "fleet.yaml", "--wait")
    assert (
        "ranks 3 of 3 hosts with the fleet's pipeline"
        in (await live.cli("check", "--live", "--url", url)).stdout
    )
    assert not await live.facts("hold.taken")

    async with Client(base_url=url, trust_env=False) as api:
        first, *_ = (await api.ask("n1 n2 gpu1", "vm")).split()
        assert [await api.ask("n1", name, 999) for name in ("huge", "db-1")] == ["", ""]
    (held,) = [one for one in await live.get("workloads") if "heldUntil" in one]
    assert (held["name"], held["state"], held["node"]) == ("vm", "expected", first)
    assert "huge was only asked about: for a new server, 0 of 1" in (await live.cli("explain", "huge")).stdout
    answer = json.loads((await live.cli("explain", "db-1", "-o", "json")).stdout)["answer"]
    assert answer["reason"].startswith("for a resize, 0 of 1")
    assert "the-users-token" not in process.output.read_text()
