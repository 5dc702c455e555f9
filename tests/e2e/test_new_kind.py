"""A kind that is added to a copy of the schemas, by the steps in `kinds.py`, works with no other change."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import dunnage_schemas

REPORT = '''

class Widget(Schema, frozen=True, kw_only=True):
    """A toy."""

    name: Name
    size: Resources
    owners: tuple[Name, ...] = ()
    weight: Positive = 1
    uid: Name | None = None
    version: Integer | None = None
'''
DECLARATION = 'KINDS += (ObjectKind("widget", "widgets", Widget, table="toys"),)\n'
IMPORT = "from dunnage_schemas.model import "
WIDGET = {"name": "a", "size": {"gpu": 8}, "owners": ["x", "y"], "uid": "u1", "version": 5}


@pytest.fixture
def schemas(tmp_path, monkeypatch):
    """The folder of the changed schemas, which every process that the test starts will import."""
    folder = shutil.copytree(Path(dunnage_schemas.__file__).parent, tmp_path / "copy" / "dunnage_schemas")

    def edit(name, before, field="", end=""):
        text = (folder / name).read_text().replace(IMPORT, f"{IMPORT}Widget\n{IMPORT}", 1)
        (folder / name).write_text(text.replace(before, field + before, 1) + end)

    edit("model.py", "", end=REPORT)
    edit("kinds.py", "", end=DECLARATION)
    edit("facts.py", "    pools: dict", "    toys: dict[str, Widget | None] = {}\n")
    edit("fleetfile.py", "    metrics: tuple", "    widgets: tuple[Widget, ...] = ()\n")
    # This is no step of adding a kind. It brings the limit within reach of the test.
    edit("limits.py", "", end="MAX_PLAIN_OBJECTS = 1\n")
    monkeypatch.setenv("PYTHONPATH", str(folder.parent), prepend=os.pathsep)
    return folder


async def test_a_new_kind_is_applied_listed_served_exported_and_replayed(schemas, live, tmp_path):
    async def printed(*command):
        return (await live.cli(*command)).stdout

    async def served(path):
        return json.loads((await process.get(path))[1])

    async def after(verb, **data):
        await live.judged([await live.send(f"widget.{verb}", {"type": f"widget.{verb}", "data": data})])
        return [(widget.get("uid"), widget["weight"]) for widget in await served("/v1/widgets")]

    assert (await live.run(sys.executable, "-m", "dunnage_schemas.generate")).returncode == 0
    assert all('"Widget"' in path.read_text() for path in (schemas / "generated").iterdir())
    (process,) = await live.spawn_ready("ledger api")
    (file := tmp_path / "fleet.json").write_text(json.dumps({"widgets": [WIDGET]}))
    assert "Applied 1 widget" in await printed("apply", file)

    assert await live.get("widgets") == await served("/v1/widgets") == [WIDGET | {"weight": 1}]
    assert (await printed("get", "widgets")).split()[6:] == ["a", "gpu=8", "x", "y", "1", "u1", "5"]
    (row,) = csv.DictReader((await printed("get", "widgets", "-o", "csv")).lstrip("\ufeff").splitlines())
    assert (row["name"], row["weight"]) == ("a", "1")
    assert "/v1/widgets" in (await served("/openapi.json"))["paths"]
    exported = json.loads(await printed("export", "-o", "json"))
    assert exported == await served("/v1/export") == {"widgets": [WIDGET]}

    assert await after("observed", **WIDGET | {"weight": 2, "version": 4}) == [("u1", 1)]
    assert await after("observed", name="a", size={}, weight=3) == [("u1", 3)]
    assert await after("removed", name="a", uid="u1", version=4) == [("u1", 3)]
    assert await after("removed", name="a", version=6) == []
    assert await after("observed", **WIDGET) == []
    assert await after("observed", **WIDGET | {"uid": "u2"}) == [("u2", 1)]
    assert await after("observed", **WIDGET | {"uid": "u3", "version": 1}) == [("u3", 1)]
    assert await after("observed", **WIDGET | {"uid": "u2"}) == [("u3", 1)]
    assert await after("observed", name="b", size={}) == [("u3", 1)]
    assert "which is the limit" in (await served("/v1/dead"))[0]["reason"]
    facts = [(fact["type"], fact["data"]["widget"]) for fact in await served("/v1/events?type=widget")]
    assert facts == [
        (f"widget.{verb}", "a") for verb in ("updated", "updated", "removed", "updated", "updated")
    ]

    await live.cli("replay", "--verify")
    assert await printed("replay", "--until", "0s") == await printed("export")
