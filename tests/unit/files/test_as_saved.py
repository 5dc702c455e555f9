"""Every reader, with its file as Notepad, PowerShell and hands leave it."""

import codecs
import json

import pytest

from dunnage.cli.commands.dead import _read_event
from dunnage.cli.config.inputs import given_fleet, read_input
from dunnage.cli.config.settings import read_settings
from dunnage.files.documents import read_document
from dunnage.files.errors import BadFile
from dunnage.files.storage.archive import open_archive
from dunnage.files.tables.records import read_trace
from dunnage.platforms.oci.credentials import sign_in
from dunnage.platforms.oci.model import Denied
from dunnage.platforms.oci.settings import OciSettings
from dunnage.platforms.openstack.base.errors import BadCredentials
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client import credentials as openstack
from dunnage.platforms.openstack.cortex.sources import read_files
from dunnage.platforms.prometheus import client as prometheus
from dunnage.platforms.prometheus.settings import PrometheusSettings
from dunnage.runtime.base.access import ApiSettings
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.broker.endpoints import Endpoints, NatsSettings, RedisSettings
from dunnage_schemas.codec import convert
from dunnage_schemas.policy import Policy
from tests.support.fleets import GI
from tests.support.live import EXAMPLES

NATS, REDIS = "nats://127.0.0.1:1", "redis://127.0.0.1:1"
DUMP = """\
kind: Node
metadata: {name: n1, labels: {rack: 1.10, spot: no}}
status: {allocatable: {cpu: 4, memory: 64GB, pods: 110}}
---
kind: Pod
metadata: {name: web}
spec:
  containers:
    - name: main
      resources: {requests: {memory: 64 GiB}}
"""
EXPORT = """\
{"type": "archive.started", "source": "/dunnage/default", "data": {}}
{"type": "records.kept", "data": {"revision": 1, "reason": "n\u00e9\u2028"}}
{"type": "archive.finished", "data": {"revision": 1}}
"""


def planned(path):
    return read_input(path, None, None, None, None, None).fleet


def facts(path):
    with open_archive(path) as archive:
        return list(archive.facts())


def prometheus_token(path):
    given = {
        "url": "http://127.0.0.1:1",
        "queries": [{"query": "up", "nodeLabel": "n"}],
        "tokenFile": str(path),
    }
    return prometheus._headers(convert(given, PrometheusSettings))


def nats_token(path):
    return Endpoints(NATS, REDIS, NatsSettings(token_file=str(path))).nats_login()["token"]()


def redis_password(path):
    client = Endpoints(NATS, REDIS, redis=RedisSettings(password_file=str(path))).open_redis()
    return client.get_connection_kwargs()["credential_provider"].get_credentials()


# A file's name, its clean text, and its reader.
READERS = {
    "fleet": ("f.yaml", (EXAMPLES / "fleet.yaml").read_text(), planned),
    "json": ("f.json", '{"nodes":\n [{"name": "né", "capacity": {"cpu": 1}}]}\n', planned),
    "settings": ("s.yaml", (EXAMPLES / "settings.yaml").read_text(), read_settings),
    "policy": ("p.yaml", "pipeline: spread\nwatermark: 0.9\n", lambda path: read_document(path, Policy)),
    "nodes": ("n.csv", "name,cpu\nné,4\n", lambda path: given_fleet(None, [path], None)),
    "workloads": ("w.csv", "name,cpu\nné,4\n", lambda path: given_fleet(None, None, [path])),
    "trace": ("t.csv", "name,cpu,start,end\nné,4,0,9\n", lambda path: read_trace(path, warn=pytest.fail)),
    "kubectl": ("k.yaml", DUMP, planned),
    "cortex": (
        "c.yaml",
        (EXAMPLES / "cortex/kvm.yaml").read_text(),
        lambda path: read_files([path]).manifests,
    ),
    "export": ("e.jsonl", EXPORT, facts),
    "event": ("e.json", '{"type": "node.removed",\n "data": {"name": "né"}}\n', _read_event),
    "api token": ("token", "s3cret\n", lambda path: ApiSettings(token_file=str(path)).current_token()),
    "prometheus token": ("token", "s3cret\n", prometheus_token),
    "nats token": ("token", "s3cret\n", nats_token),
    "redis password": ("password", "s3crét\n", redis_password),
    "openstack secret": (
        "password",
        "s3crét\n",
        lambda _: openstack._secret(OpenStackSettings(secret_folder=".")),
    ),
}


@pytest.mark.parametrize(("name", "text", "read"), READERS.values(), ids=READERS)
def test_marks_encodings_and_line_ends_change_nothing(save, name, text, read):
    clean = read(save(name, text.encode()))
    assert clean
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        assert read(save(name, text.replace("\n", "\r\n").encode(encoding))) == clean, encoding


@pytest.mark.parametrize(
    "reader",
    ["fleet", "json", "settings", "policy", "nodes", "workloads", "trace", "kubectl", "export", "event"],
)
def test_one_stray_byte_is_refused_with_its_place_and_the_remedy(save, reader):
    name, text, read = READERS[reader]
    first, rest = text.encode().split(b"\n", 1)
    with pytest.raises(BadFile) as refusal:
        read(save(name, first + b"\n\x96" + rest))
    assert str(refusal.value) == f"{name}:2: byte 0x96 in column 1 is not valid UTF-8; save the file as UTF-8"


def test_stray_byte_in_a_manifest_is_its_fault(save):
    (fault,) = read_files([save("c.yaml", b"kind: Pipeline\n# \x96")]).faults.values()
    assert fault == "c.yaml:2: byte 0x96 in column 3 is not valid UTF-8; save the file as UTF-8"


def test_stray_byte_is_named_in_a_file_that_a_library_reads(save):
    with pytest.raises(BadCredentials, match=r"clouds.yaml:2: byte 0x96 in column 3"):
        openstack.Login(OpenStackSettings(clouds_file=str(save("clouds.yaml", b"clouds:\n# \x96"))))
    with pytest.raises(Denied, match="config:2: byte 0x96 in column 3"):
        sign_in(OciSettings(config_file=str(save("config", b"[DEFAULT]\n# \x96"))))


@pytest.mark.parametrize("reader", ["fleet", "settings", "policy", "kubectl", "cortex"])
def test_empty_documents_around_the_real_ones_change_nothing(save, reader):
    name, text, read = READERS[reader]
    assert read(save(name, f"---\n# first\n---\n{text}...\n---\n")) == read(save(name, text))


@pytest.mark.parametrize("reader", ["nodes", "workloads", "trace"])
def test_every_table_is_read_as_a_european_spreadsheet_saves_it(save, reader):
    name, _, read = READERS[reader]
    times = (
        ("start,end", "0.5,9", "Start;END", "0,5;9") if reader == "trace" else ("disk", "1G", "Disk", "1 GB")
    )
    clean = f"name,cpu,memory,{times[0]}\na,1.5,64G,{times[1]}\nb,2,64Gi,{times[1]}\n"
    saved = f"Our fleet;;;\n;;;\nName;CPU;Memory;{times[2]}\n"
    saved += f"a;1,5;64GB;{times[3]}\n\nb;2;64 GiB;{times[3]}\n;;;\n"
    assert read(save(name, saved)) == read(save(name, clean))


def test_a_dump_keeps_unquoted_labels_as_typed_and_reads_sizes_as_people_write_them(save):
    fleet = planned(save("k.yaml", DUMP))
    assert (fleet.nodes[0].labels["rack"], fleet.nodes[0].labels["spot"]) == ("1.10", "no")
    assert (fleet.nodes[0].capacity["memory"], fleet.workloads[0].requests["memory"]) == (64 * 10**9, 64 * GI)


def test_a_json_dump_may_have_numbers_and_booleans_as_labels(save):
    node = {"kind": "Node", "metadata": {"name": "n", "labels": {"rack": 7, "spot": True}}}
    node |= {"spec": {"unschedulable": True}, "status": {"allocatable": {"cpu": 4}}}
    (read,) = planned(save("k.json", json.dumps(node))).nodes
    assert (read.labels["rack"], read.labels["spot"], read.cordoned, read.fault) == ("7", "true", True, None)


def test_unquoted_labels_in_the_settings_stay_as_typed(save):
    text = (
        "fleets: {a: {pools: [{name: p, max: 1, template: {capacity: {}, labels: {os: 22.10, spot: on}}}]}}"
    )
    assert read_settings(save("s.yaml", text)).fleets["a"].pools[0].template.labels == {
        "os": "22.10",
        "spot": "on",
    }


@pytest.mark.parametrize(
    ("reader", "text", "place"),
    [
        ("fleet", "workloads: [{name: w, requests: {memory: 512m}}]", "f.yaml:1"),
        ("settings", "fleets: {a: {policy: {headroom: [{count: 1, requests: {memory: 512m}}]}}}", "s.yaml:1"),
        ("nodes", "name,memory\nn,512m", "n.csv:2"),
        ("workloads", "name,memory\nw,512m", "w.csv:2"),
        ("kubectl", DUMP.replace("64 GiB", "512m"), "k.yaml:10: pod default/web"),
    ],
)
def test_thousandths_of_a_byte_get_a_warning(save, capsys, reader, text, place):
    name, _, read = READERS[reader]
    read(save(name, text))
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"warning: {place}: ")
    assert warning.endswith("512m is in thousandths of a byte; did you mean 512Mi?")


@pytest.mark.parametrize(
    ("typed", "amount"),
    [
        ("64GB", 64 * 10**9),
        ("64 GiB", 64 * GI),
        ("64gb", 64 * 10**9),
        ("64 GIB", 64 * GI),
        ("512mb", 512 * 10**6),
    ],
)
def test_a_unit_of_bytes_may_be_in_any_case(save, typed, amount):
    (node,) = given_fleet(None, [save("n.csv", f"name,memory\nn,{typed}")], None).nodes
    assert node.capacity["memory"] == amount


def test_empty_settings_get_a_warning(save, capsys):
    assert read_settings(save("s.yaml", "")) == read_settings(None)
    assert capsys.readouterr().err == "warning: s.yaml: is empty, so every default applies\n"


def test_thousandths_that_kubernetes_itself_writes_get_none(save, capsys):
    planned(save("k.yaml", DUMP.replace("64 GiB", "107374182400m")))
    assert capsys.readouterr().err == ""


def test_a_token_that_is_not_text_is_refused_unquoted(save):
    with pytest.raises(
        Interrupted, match=r"^cannot read token: byte number 5 is not valid UTF-8; save the file as UTF-8$"
    ):
        nats_token(save("token", b"s3cr\xe9t"))


@pytest.mark.parametrize(
    ("damage", "byte"), [(b"A", "0x41"), (b"\x01\xd8A\x00", "0x01")], ids=["cut short", "lone surrogate"]
)
def test_damaged_utf16_export_is_refused_with_its_place_and_the_remedy(save, damage, byte):
    # The line is longer than what is decoded at once.
    before = EXPORT.partition("\n")[0] + "\r\n" + " " * 20_000
    with pytest.raises(BadFile) as refusal:
        facts(save("e.jsonl", codecs.BOM_UTF16_LE + before.encode("utf-16-le") + damage))
    assert str(refusal.value) == (
        f"e.jsonl:2: byte {byte} in column 20001 is not valid UTF-16; save the file as UTF-8"
    )


def test_a_file_that_a_library_cannot_read_is_refused_with_the_remedy(save):
    remedy = "save it as UTF-8"
    with pytest.raises(BadCredentials, match=remedy):
        openstack.Login(OpenStackSettings(clouds_file=str(save("clouds.yaml", "clouds:".encode("utf-16")))))
    for encoding in ("utf-16", "utf-8-sig"):
        with pytest.raises(Denied, match=remedy):
            sign_in(OciSettings(config_file=str(save("config", "[DEFAULT]\n".encode(encoding)))))
    with pytest.raises(Interrupted, match=remedy):
        Endpoints(
            NATS, REDIS, NatsSettings(credentials_file=str(save("c", b"USER JWT\r\nUSER NKEY SEED\r\n")))
        )


@pytest.mark.parametrize(
    "slip",
    ["redisUrl:redis://:{}@127.0.0.1", "{{redisUrl:{}, http: x}}", "fleets: {{a: {{prometheus: 'u:{}@h'}}}}"],
)
def test_a_value_that_may_hold_a_secret_is_not_quoted(save, slip):
    with pytest.raises(BadFile, match=r"\(not shown\)") as refusal:
        read_settings(save("s.yaml", slip.format("s3cret")))
    assert "s3cret" not in str(refusal.value)


def test_any_other_value_of_the_settings_is_quoted(save):
    with pytest.raises(BadFile, match="'kubernets' is not one of"):
        read_settings(save("s.yaml", "fleets: {a: {platform: kubernets}}"))
