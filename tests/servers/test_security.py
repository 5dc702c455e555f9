"""TLS, credentials, and the sample permissions, on real servers."""

import asyncio
import json
import re
import subprocess
from base64 import urlsafe_b64encode
from contextlib import ExitStack
from pathlib import Path
from random import Random

import nats
import nkeys
import pytest

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config.settings import Settings, read_settings
from dunnage.cli.local.servers import HOST, free_port
from dunnage.files.errors import BadFile
from tests.support.certificates import self_signed
from tests.support.clusters import nats_server, redis_server
from tests.support.live import DUNNAGE, EXAMPLES, Process, eventually

PERMISSIONS = Path(__file__).parents[2] / "infra/nats/permissions.conf"
SECRET = "hunter2-do-not-log"


class Site:
    """Servers of one test's own, and Dunnage with the given settings."""

    def __init__(self, folder, stack, servers):
        self.folder, self._stack = folder, stack
        self.settings = {"natsUrl": servers.nats.url, "redisUrl": servers.redis.url}
        self.settings["fleets"] = {folder.name.replace("_", "-"): {}}

    def start(self, server):
        self._stack.callback(server.kill)
        server.start()
        return server

    def secret(self, name, text=SECRET):
        (self.folder / name).write_text(text + "\n")
        return str(self.folder / name)

    def _command(self, arguments, changes):
        (path := self.folder / f"{free_port()}.json").write_text(json.dumps(self.settings | changes))
        return [*DUNNAGE, *map(str, arguments), "-c", str(path)]

    async def cli(self, *arguments, status=0, **changes):
        command = self._command(arguments, changes)
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=100)
        told = done.stdout + done.stderr
        assert (done.returncode, "Traceback" in told, SECRET in told) == (status, False, False), told
        return told

    def run_all(self, **changes):
        port, output = free_port(), self.folder / f"{free_port()}.log"
        with output.open("w") as sink:
            command = self._command(["run", "all"], changes | {"http": f"{HOST}:{port}"})
            process = Process(subprocess.Popen(command, stdout=sink, stderr=sink), port, output)
        self._stack.callback(process.kill)
        return process

    async def assert_it_works(self):
        process = await self.run_all().ready()
        assert "on a node" in await self.cli("apply", EXAMPLES / "fleet.yaml", "--wait")
        assert "warning" not in await self.cli("get", "nodes")
        return process


@pytest.fixture
def site(tmp_path, servers):
    with ExitStack() as stack:
        yield Site(tmp_path, stack, servers)


async def test_both_servers_with_mutual_tls_and_passwords_that_rotate(site):
    pair = self_signed(site.folder)
    cert, key = pair["certFile"], pair["keyFile"]

    def nats_settings(password):
        tls = {"cert_file": cert, "key_file": key, "ca_file": cert, "verify": True}
        return {"tls": tls, "authorization": {"user": "dunnage", "password": password}}

    bus, port = site.start(nats_server(site.folder / "nats", nats_settings(SECRET))), free_port()
    tls = (
        "port 0",
        f"tls-port {port}",
        f"tls-cert-file {cert}",
        f"tls-key-file {key}",
        f"tls-ca-cert-file {cert}",
    )
    users = "user default off", f"user dunnage on >{SECRET} ~dunnage:* +@all -@dangerous"
    site.start(redis_server(site.folder / "redis", *tls, *users, port=port))
    login = pair | {"caFile": cert, "user": "dunnage"}
    site.settings |= {
        "natsUrl": f"tls://{HOST}:{bus.port}",
        "redisUrl": f"rediss://{HOST}:{port}",
        "nats": login | {"passwordFile": site.secret("nats-password")},
        "redis": login | {"passwordFile": site.secret("redis-password")},
    }
    process = await site.assert_it_works()

    untrusting = {"user": "dunnage", "passwordFile": site.secret("nats-password")}
    assert "CERTIFICATE_VERIFY_FAILED" in await site.cli("get", "nodes", status=1, nats=untrusting)
    wrong = login | {"passwordFile": site.secret("wrong", f"not-{SECRET}")}
    assert re.search("Authorization Violation|reset", await site.cli("get", "nodes", status=1, nats=wrong))
    assert "invalid username-password" in await site.cli("get", "nodes", redis=wrong)

    bus.kill()
    await eventually(lambda: process.answers("/readyz", 503))
    (site.folder / "nats.conf").write_text(json.dumps(nats_settings(f"new-{SECRET}"), indent=1))
    site.secret("nats-password", f"new-{SECRET}")
    bus.start()
    await process.ready()
    assert SECRET not in process.output.read_text()


async def test_tls_is_never_given_up_for_a_server_that_lacks_it(site):
    trust = {"caFile": self_signed(site.folder)["certFile"]}
    await site.cli("get", "nodes", status=1, nats=trust)
    assert "must start with rediss" in await site.cli("get", "nodes", status=2, redis=trust)
    assert "cannot set up TLS with none.pem" in await site.cli(
        "run", "all", status=2, nats={"caFile": "none.pem"}
    )


async def test_a_token_and_passwords_in_the_addresses_stay_out_of_the_log(site):
    bus = site.start(nats_server(site.folder / "nats", {"authorization": {"token": SECRET}}))
    redis = site.start(redis_server(site.folder / "redis", f"requirepass {SECRET}"))
    site.settings |= {"natsUrl": bus.url, "redisUrl": f"redis://:{SECRET}@{HOST}:{redis.port}"}
    await site.cli("get", "nodes", status=1, nats={"tokenFile": site.secret("token")})
    site.settings["natsUrl"] = f"nats://{SECRET}@{HOST}:{bus.port}"
    process = await site.assert_it_works()
    bus.kill()
    redis.kill()
    await eventually(lambda: "trouble with NATS" in process.output.read_text())
    assert "cannot reach NATS" in await site.cli("get", "nodes", status=1)
    assert SECRET not in process.output.read_text()


def key_pair(prefix, random):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(random.randbytes(32), prefix)))


def jwt(issuer, subject, **claims):
    def part(data):
        return urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    signed = (
        part({"typ": "JWT", "alg": "ed25519-nkey"}) + b"." + part(names | {"nats": claims | {"version": 2}})
    )
    return (signed + b"." + part(issuer.sign(signed))).decode()


async def test_a_credentials_file(site):
    random = Random(1)
    kinds = (
        nkeys.PREFIX_BYTE_OPERATOR,
        nkeys.PREFIX_BYTE_ACCOUNT,
        nkeys.PREFIX_BYTE_ACCOUNT,
        nkeys.PREFIX_BYTE_USER,
    )
    operator, system, account, user = (key_pair(kind, random) for kind in kinds)
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = unlimited | dict.fromkeys(("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1)
    accounts = {
        system.public_key.decode(): jwt(operator, system, type="account"),
        account.public_key.decode(): jwt(operator, account, type="account", limits=limits),
    }
    config = {
        "operator": jwt(operator, operator, type="operator"),
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": accounts,
    }
    parts = {
        "NATS USER JWT": jwt(account, user, type="user", **unlimited),
        "USER NKEY SEED": user.seed.decode(),
    }
    text = "\n".join(
        f"-----BEGIN {name}-----\n{one}\n------END {name}------\n" for name, one in parts.items()
    )
    bus = site.start(nats_server(site.folder / "nats", config))
    site.settings |= {"natsUrl": bus.url, "nats": {"credentialsFile": site.secret("user.creds", text)}}
    await site.assert_it_works()


async def test_under_the_sample_permissions_a_publisher_writes_only_to_its_own_inbox(site, monkeypatch):
    for user in ("DUNNAGE", "PROD_PUBLISHER", "PROD_PLATFORM"):
        monkeypatch.setenv(f"{user}_PASSWORD", SECRET)
    bus = site.start(nats_server(site.folder / "nats", PERMISSIONS.read_text()))
    site.settings |= {
        "natsUrl": bus.url,
        "nats": {"user": "dunnage", "passwordFile": site.secret("password")},
        "fleets": {"prod": {"retention": {"facts": 10}}, "other": {}},
    }
    process, refusals = await site.run_all().ready(), asyncio.Queue()

    def connect(user):
        prefix = "_INBOX" if user == "dunnage" else f"_REPLY.{user}"
        return nats.connect(bus.url, user=user, password=SECRET, inbox_prefix=prefix, error_cb=refusals.put)

    def observed(kind, **data):
        return json.dumps({"type": f"{kind}.observed", "data": data}).encode()

    async with await connect("prod-publisher") as publisher, await connect("dunnage") as operator:
        await operator.jetstream().add_consumer("dunnage-log-prod", durable_name="platform")
        for number in range(25):
            node = observed("node", name=f"n{number}", capacity={"cpu": 1})
            await publisher.jetstream().publish("dunnage.in.prod.node.observed", node)
        for subject in (
            "dunnage.in.other.node.observed",
            "dunnage.log.prod.workload.placed",
            "dunnage.dead.prod",
            "dunnage.propose.prod",
            "dunnage.rpc.prod.place",
            "$JS.API.STREAM.PURGE.dunnage-in-prod",
            "$KV.dunnage-leases.prod.ledger",
        ):
            await publisher.publish(subject, node)
            assert f'violation for publish to "{subject.lower()}"' in str(await refusals.get())
        for subject in ("dunnage.log.prod.>", "dunnage.in.other.>", "_INBOX.>"):
            await publisher.subscribe(subject)
            assert "violation for subscription" in str(await refusals.get())
        assert (await operator.jetstream().stream_info("dunnage-in-other")).state.last_seq == 0

        async with await connect("prod-platform") as platform:
            asked = observed("workload", name="w", requests={"cpu": 1})
            assert json.loads((await platform.request("dunnage.rpc.prod.place", asked, 30)).data)["data"][
                "node"
            ]
            facts = await platform.jetstream().pull_subscribe_bind("platform", "dunnage-log-prod")
            await (await facts.fetch(1, 30))[0].ack_sync()

        async def checkpointed():
            return any("checkpoints" in one.config.name for one in await operator.jetstream().streams_info())

        await eventually(checkpointed)
    await site.cli("backup", site.folder / "backup.jsonl", "--fleet", "prod")
    assert (refusals.empty(), "violation" in process.output.read_text()) == (True, False)


def test_a_bad_option_in_the_address_of_redis_is_named_without_the_password():
    with pytest.raises(BadInput, match="'db'") as refusal:
        Settings(redis_url=f"redis://:{SECRET}@127.0.0.1:1?db=x").endpoints()
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    "slip", ["api: {}", "api: {{token: *{}}}", "api: {{token {}}}", "api: {{token: !{} x}}", "natsUrl: u:{}@"]
)
def test_a_slip_in_the_settings_does_not_show_a_secret(tmp_path, slip):
    (path := tmp_path / "settings.yaml").write_text(slip.format(SECRET))
    with pytest.raises(BadFile, match=r"settings\.yaml:1: (api|natsUrl)") as refused:
        read_settings(path)
    assert SECRET not in str(refused.value)
