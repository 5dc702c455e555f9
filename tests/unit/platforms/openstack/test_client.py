import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from dunnage.cli.config.openstack import CloudEntry
from dunnage.platforms.openstack.base.errors import BadCredentials
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client.credentials import Login
from dunnage.platforms.openstack.client.notifications import topic_of
from dunnage_schemas.codec import convert

SECRET = "s3cret"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cloud": "a", "secretFolder": "b"}, "not both"),
        ({"keyFile": "key"}, "needs a certFile"),
        ({"interval": 0}, "more than 0"),
        ({"overcommitIn": "hypervisors"}, "needs hypervisorClusters"),
        ({"notifications": [{}]}, "exactly one of url and urlFile"),
        ({"notifications": [{"url": f"rabbit://me:{SECRET}@a:5672,me:{SECRET}@b:5672/"}]}, "not one address"),
        ({"notifications": [{"url": f"amqp://me:1/{SECRET}@a/"}]}, "percent-encode"),
    ],
)
def test_bad_settings_are_refused_without_quoting_a_secret(settings, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        convert(settings, CloudEntry)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        (f"clouds:\n  a:\n    auth: {{password: '{SECRET}\n", "is not valid YAML"),
        ("clouds: {a: {region_name: , auth: {}}}", "has no value"),
        ("clouds: {b: {auth: {}}}", "Cloud a was not found"),
        (f"clouds: {{a: {{auth: {{password: {SECRET}}}}}}}", "there is no auth_url"),
        ("clouds: {a: {auth: {auth_url: 'http://127.0.0.1', username: me}}}", "neither a password nor"),
        ("clouds: {a: {cert: lost.pem, auth: {auth_url: 'http://127.0.0.1', password: x}}}", "lost.pem"),
    ],
)
def test_a_bad_clouds_file_is_refused_without_quoting_a_secret(tmp_path, text, cause):
    if text:
        (tmp_path / "clouds.yaml").write_text(text)
    with pytest.raises(BadCredentials, match=cause) as refusal:
        Login(OpenStackSettings(cloud="a", clouds_file=str(tmp_path / "clouds.yaml")))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("name", ["password", "application_credential_secret"])
def test_a_secret_in_a_variable_may_have_braces(tmp_path, monkeypatch, name):
    (tmp_path / "clouds.yaml").write_text("clouds: {}")
    given = {"auth_url": "http://127.0.0.1", "application_credential_id": "id", name: f"a{{{SECRET}}}"}
    for key, value in (given | {"client_config_file": str(tmp_path / "clouds.yaml")}).items():
        monkeypatch.setenv(f"OS_{key.upper()}", value)
    assert Login(OpenStackSettings(cloud="envvars")).connection.config.auth[name] == given[name]


@pytest.mark.parametrize("changed", ["clouds.yaml", "secure.yaml", "client.pem"])
def test_a_login_is_outdated_once_any_of_its_files_changes(tmp_path, changed):
    cloud = {"cert": str(tmp_path / "client.pem"), "auth": {"auth_url": "http://127.0.0.1", "password": "x"}}
    files = {
        "clouds.yaml": json.dumps({"clouds": {"a": cloud}}),
        "secure.yaml": "clouds: {}",
        "client.pem": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    login = Login(OpenStackSettings(cloud="a", clouds_file=str(tmp_path / "clouds.yaml")))
    assert not login.outdated
    (tmp_path / changed).write_text(files[changed] + "\n")
    assert login.outdated


def test_a_cloud_that_hangs_does_not_keep_a_command_from_ending(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        auth = {"auth_url": f"http://127.0.0.1:{silent.getsockname()[1]}/v3", "password": "x"}
        (tmp_path / "clouds.yaml").write_text(json.dumps({"clouds": {"a": {"auth": auth}}}))
        variables = os.environ | {"OS_CLIENT_CONFIG_FILE": str(tmp_path / "clouds.yaml")}
        with subprocess.Popen(
            [sys.executable, "-m", "dunnage", "plan", "--cloud", "a"], env=variables
        ) as plan:
            try:
                with silent.accept()[0]:
                    plan.send_signal(signal.SIGINT)
                    assert plan.wait(30) != 0
            finally:
                plan.kill()


@pytest.mark.parametrize(
    ("event", "topic"),
    [
        ("instance.create.end", "servers"),
        ("instance.live_migration_rollback.end", "servers"),
        ("compute_task.build_instances.error", "servers"),
        ("service.update", "hosts"),
        ("aggregate.add_host.end", "hosts"),
        ("instance.create.start", None),
        ("instance.exists", None),
        ("keypair.create.end", None),
    ],
)
def test_a_notification_says_what_to_read_with_or_without_its_envelope(event, topic):
    message = json.dumps({"event_type": event, "payload": {}})
    wrapped = json.dumps({"oslo.version": "2.0", "oslo.message": message})
    assert topic_of(message.encode()) == topic_of(wrapped.encode()) == topic


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"event_type": 1}', b'{"oslo.message": "{"}'])
def test_a_malformed_notification_is_passed_over(body):
    assert topic_of(body) is None
