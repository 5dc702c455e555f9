"""Trouble with one pool is that pool's alone, and its message says what to do."""

import asyncio
import threading
from dataclasses import replace
from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from dunnage.platforms.oci.credentials import STATEMENTS, sign_in
from dunnage.platforms.oci.model import Busy
from dunnage.platforms.oci.sdk import Api
from dunnage.platforms.oci.settings import OciSettings
from dunnage_schemas.codec import convert
from tests.support.fleets import node, pool, workload
from tests.support.live import eventually
from tests.support.oci.server import WRITES, api_key, write_config
from tests.support.oci.world import COMPARTMENT, Pool


def warnings(logs):
    return [line["event"] for line in logs if line["log_level"] == "warning"]


def calls_about(cloud, pool, operation):
    return sum(call.target == pool.id for call in cloud.made(operation))


@pytest.mark.parametrize("status", [429, 500, None])
async def test_a_pool_that_cannot_be_read_backs_off_while_another_grows(rig, cloud, status):
    first, second = cloud.add_pool("first"), cloud.add_pool("second")
    await rig.start((first, {"priority": 1}), second)
    cloud.fail(None, status, pool=first)
    await rig.pass_time(120)
    waits = []
    for _ in range(7):
        waits.append((rig.pool("first").back_off_until - rig.now).total_seconds())
        before = calls_about(cloud, first, "get_pool")
        await rig.pass_time(waits[-1] - 1)
        await rig.pass_time(1)
        assert calls_about(cloud, first, "get_pool") == before + 1
    assert waits == [5, 10, 20, 40, 80, 120, 120]
    assert rig.pool("first").error.startswith(f"instance pool {first.id}: cannot read it")
    rig.see(workload("a", 6))
    await rig.run(2)
    assert (cloud.sizes_set, rig.pool("second").back_off_until) == ([("second", 1)], None)
    cloud.hooks.clear()
    await rig.pass_time(120)
    rig.see(workload("b", 6))
    await rig.run(2)
    assert cloud.sizes_set == [("second", 1), ("first", 1)]


async def test_a_throttled_write_waits_as_long_as_the_service_asks(rig, cloud):
    first, second = cloud.add_pool("first"), cloud.add_pool("second")
    await rig.start(first, second)
    cloud.fail("update_pool", 429, "TooManyRequests", headers={"retry-after": 45}, times=1, pool=first)
    rig.ask("first", add=1)
    rig.ask("second", add=1)
    asked_at = rig.now
    await rig.obey(5)
    assert (cloud.sizes_set, calls_about(cloud, first, "update_pool")) == ([("second", 1)], 1)
    assert rig.pool("first").back_off_until == asked_at + timedelta(seconds=45)
    await rig.obey(1)
    assert cloud.sizes_set == [("second", 1), ("first", 1)]


async def test_a_pool_that_is_scaling_backs_off_and_grows_afterwards(rig, cloud):
    first, second = cloud.add_pool("first", boot_seconds=60), cloud.add_pool("second")
    await rig.start((first, {"priority": 1}), second)
    rig.see(workload("a", 6))
    await rig.run()
    rig.see(workload("b", 6))
    await rig.run(seconds=1)
    assert "it is SCALING" in rig.pool("first").error
    rig.see(workload("c", 6))
    await rig.run(10)
    assert cloud.sizes_set == [("first", 1), ("second", 1), ("first", 2)]
    assert len(cloud.made("update_pool")) == 3


async def test_an_open_circuit_breaker_stops_the_calls_about_its_own_pool(rig, cloud):
    first, second = cloud.add_pool("first"), cloud.add_pool("second")
    await rig.start(first, second)
    cloud.fail(None, 500, "InternalServerError", pool=first)
    cloud.calls.clear()
    for _ in range(13):
        await rig.pass_time(120)
    assert "the circuit breaker is open" in rig.pool("first").error
    assert [calls_about(cloud, one, "get_pool") for one in (first, second)] == [10, 13]
    assert (rig.pool("first").back_off_until > rig.now, rig.pool("second").error) == (True, None)


async def test_a_circuit_breaker_closes_again(rig, cloud):
    first = cloud.add_pool()
    await rig.start(first, refreshInterval="50ms")
    cloud.fail(None, 500, "InternalServerError", times=10)
    cloud.resize(first, 1)

    async def adopted():
        await rig.pass_time(1)
        return rig.members()

    await eventually(adopted)
    assert cloud.hooks[0].times == 0


async def test_calls_that_hang_hold_up_neither_the_event_loop_nor_another_pool(rig, cloud):
    first, second = cloud.add_pool("first"), cloud.add_pool("second")
    await rig.start(first, second)
    hanging, go = [], threading.Event()
    cloud.on("get_pool", lambda: (hanging.append(1), go.wait(60)), pool=first, times=2)
    rig.ask("first", add=1)
    rig.ask("second", add=1)
    rig.wait(minutes=3)
    work = [
        *await rig.surveyor.start_readings(rig),
        *(asyncio.create_task(rig.perform(d)) for d in rig.actions()),
    ]
    await eventually(lambda: len(hanging) == 2 and sum(task.done() for task in work) == 2)
    assert cloud.sizes_set == [("second", 1)]
    go.set()
    await asyncio.gather(*work)
    assert cloud.sizes_set == [("second", 1), ("first", 1)]


async def test_a_wrong_ocid_gives_one_message_with_the_pool_and_the_policy(rig, cloud):
    wrong = Pool("ocid1.instancepool.oc1.phx.wrong", "")
    with capture_logs() as logs:
        await rig.start((wrong, {"min": 1}), cloud.add_pool(), compartmentId=COMPARTMENT)
        rig.see(workload("w", 5))
        await rig.run(4, seconds=120)
    message = (
        f"instance pool {wrong.id}: cannot read it (404 NotAuthorizedOrNotFound): either the OCID or the "
        "region is wrong, or this policy is needed: "
        f"Allow group <group> to manage instance-pools in compartment id {COMPARTMENT}"
    )
    assert (warnings(logs), rig.pool("wrong").fault) == ([message], message)
    assert (rig.targets(), rig.members()) == ([("general", 1)], [rig.where("w")])


@pytest.mark.parametrize(
    ("operation", "right"),
    [
        ("list_instances", "manage instance-pools"),
        ("get_configuration", "read instance-configurations"),
        ("list_shapes", "inspect instance-family"),
        ("list_attachments", "inspect instance-family"),
        ("get_vnic", "read virtual-network-family"),
        ("update_pool", "use subnets"),
        ("detach_instance", "manage instance-family"),
    ],
)
async def test_a_missing_permission_is_named_and_granting_it_needs_no_restart(rig, cloud, operation, right):
    pool = cloud.add_pool(shape="VM.Standard2.4", running=1)
    rig.joins = lambda instance: node(instance.name, addresses=[instance.private_ip])
    cloud.fail(operation, 404, "NotAuthorizedOrNotFound")
    with capture_logs() as logs:
        await rig.start(pool)
        if operation in WRITES:
            rig.ask(**{"add": 1} if operation == "update_pool" else {"remove": tuple(rig.members())})
        await rig.run(4, seconds=30)
    (message,) = warnings(logs)
    assert message == (rig.pool().fault or rig.pool().error)
    assert message.startswith(f"instance pool {pool.id}: cannot ")
    assert f"Allow group <group> to {right} in compartment id {COMPARTMENT}" in message
    assert (pool.size, rig.actions()) == (1, [])
    cloud.hooks.clear()
    rig.see(workload("a", 6), workload("b", 6))
    await rig.run(4, seconds=150)
    assert sorted(rig.where().values()) == rig.members()


def test_the_policy_that_is_suggested_for_a_workload_is_not_for_every_user():
    statement = STATEMENTS["workloadIdentity"].format("use vnics", "tenancy")
    assert statement.startswith("Allow any-user to use vnics in tenancy where all {request.principal.type=")


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ({"held_in": "STOPPED"}, "it is STOPPED"),
        ({"held_in": "TERMINATED"}, "it is TERMINATED"),
        ({"kind": "GMC"}, "it is a GMC pool, whose size does not count instances"),
    ],
)
async def test_a_pool_that_cannot_be_scaled_is_left_alone(rig, cloud, behaviour, cause):
    await rig.start((cloud.add_pool(**behaviour), {"min": 1}))
    await rig.run(2)
    assert (rig.pool().fault.endswith(cause), rig.targets()) == (True, [])


async def test_a_pool_that_the_settings_do_not_name_is_never_touched(rig, cloud):
    other = cloud.add_pool("other")
    await rig.start(cloud.add_pool())
    rig.see(pool("applied", uid=other.id, min=1))
    await rig.run(3)
    assert [call for call in cloud.calls if call.target == other.id] == []
    assert "not among the instance pools" in rig.pool("applied").error


def test_whatever_a_signer_raises_is_trouble_whose_text_is_not_shown(cloud):
    """A signer that renews its token does so in the middle of a call."""

    def expired(_request):
        raise RuntimeError("s3cret")

    settings = convert(cloud.settings(), OciSettings)
    api = Api(settings, replace(sign_in(settings), signer=expired))
    with pytest.raises(Busy, match=r"^cannot read it: the call failed \(RuntimeError\)$"):
        api.pool(cloud.add_pool().id)


async def test_a_key_that_is_refused_is_named_and_read_again(rig, cloud, tmp_path):
    write_config(tmp_path, api_key("revoked"))
    await rig.start(cloud.add_pool())
    assert f"OCI does not accept the profile DEFAULT of {cloud.config_file}" in rig.pool().fault
    write_config(tmp_path, pass_phrase="open sesame")
    await rig.pass_time(10)
    assert rig.pool().fault is None


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (None, None, "there is no such file"),
        ("[DEFAULT]\n", "", "it is not an OCI configuration file"),
        ("user=ocid1.user.oc1..tester", "", "user is missing"),
        ("fingerprint=ab", "fingerprint=zz", "fingerprint is malformed"),
        ("key.pem", "lost.pem", "its key_file cannot be read"),
        ("pass_phrase=s3cret", "pass_phrase=s3cret!", "its pass_phrase is wrong"),
        ("pass_phrase=s3cret", "pass_phrase s3cret", "it is not an OCI configuration file"),
    ],
)
async def test_a_bad_config_file_is_named_without_its_secrets_and_nothing_else_is_tried(
    rig, cloud, tmp_path, old, new, cause
):
    path = write_config(tmp_path, pass_phrase="s3cret")
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    await rig.start(cloud.add_pool(), auth=None)
    assert f"cannot sign in with the profile DEFAULT of {path}: " in rig.pool().fault
    assert (cause in rig.pool().fault, "s3cret" in rig.pool().fault, cloud.calls) == (True, False, [])
