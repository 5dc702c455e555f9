"""The test cloud's configuration files."""

import configparser
from pathlib import Path

PASSWORD = "test-cloud-password"
TOKEN = "test-cloud-token"
REGION = "RegionOne"
# Each has 16 CPUs of which 2 are reserved, and 32 GB of which 1 is. One server can have 12 CPUs.
HOSTS = ("c1", "c2", "c3")
CPU_RATIO = 2.0
# Its nova.conf fixes the memory ratio, and it puts that back within seconds.
STUBBORN = "c3"
INSTALLED = Path(__file__).parents[3] / ".servers"

_SCHEDULER = """
[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
available_filters = dunnage_nova.scheduler.DunnageFilter
enabled_filters = ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,
  ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter,DunnageFilter
weight_classes = nova.scheduler.weights.all_weighers,dunnage_nova.scheduler.DunnageWeigher
[dunnage]
url = {url}
token = {token}
timeout = 30
"""


def admin_auth(keystone):
    return {
        "auth_url": f"{keystone}/v3",
        "username": "admin",
        "password": PASSWORD,
        "project_name": "admin",
        "user_domain_id": "default",
        "project_domain_id": "default",
    }


def _write(path, sections):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_dict(sections)
    with path.open("w") as file:
        parser.write(file)


def write_configuration(folder, ports):
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    admin = admin_auth(urls["keystone"]) | {"auth_type": "password", "region_name": REGION}
    # A token that is revoked stops working within seconds.
    tokens = admin | {"www_authenticate_uri": admin["auth_url"], "interface": "public", "token_cache_time": 5}

    def database(name):
        return {"connection": f"sqlite:///{folder}/{name}.db"}

    _write(
        folder / "keystone.conf",
        {
            "api": {"response_validation": "ignore"},
            "database": database("keystone"),
            "fernet_tokens": {"key_repository": folder / "keys"},
            "fernet_receipts": {"key_repository": folder / "keys"},
            "cache": {"enabled": True, "backend": "dogpile.cache.memory"},
            "identity": {"password_hash_rounds": 4},
            "token": {"expiration": 86400},
        },
    )
    _write(
        folder / "placement.conf", {"placement_database": database("placement"), "keystone_authtoken": tokens}
    )
    _write(
        folder / "nova.conf",
        {
            "DEFAULT": {
                "host": "controller",
                "my_ip": "127.0.0.1",
                "state_path": folder,
                "transport_url": f"rabbit://guest:guest@127.0.0.1:{ports['rabbitmq']}/",
                "log_options": False,
                "compute_driver": "fake.Hypervisor",
                "reserved_host_cpus": 2,
                "reserved_host_memory_mb": 1024,
                "initial_cpu_allocation_ratio": CPU_RATIO,
                "service_down_time": 300,
            },
            # Small, so that every listing of servers or migrations takes several pages.
            "api": {"max_limit": 3, "response_validation": "ignore"},
            "api_database": database("api"),
            "database": database("cell1"),
            "conductor": {"workers": 1},
            "scheduler": {"workers": 1},
            "keystone_authtoken": tokens,
            "placement": admin,
            "neutron": admin | {"endpoint_override": urls["standin"]},
            "notifications": {"notification_format": "versioned"},
            "oslo_messaging_notifications": {"driver": "messagingv2"},
            "oslo_concurrency": {"lock_path": folder / "locks"},
            "quota": {"instances": -1, "cores": -1, "ram": -1, "server_groups": -1},
            "vnc": {"enabled": False},
            "wsgi": {"api_paste_config": INSTALLED / "openstack/etc/nova/api-paste.ini"},
        },
    )
    for host in HOSTS:
        (folder / host).mkdir()
        own = {"DEFAULT": {"host": host, "state_path": folder / host}}
        if host == STUBBORN:
            own["DEFAULT"] |= {"ram_allocation_ratio": 1.0, "update_resources_interval": 4}
            own["compute"] = {"resource_provider_association_refresh": 1}
        _write(folder / f"{host}.conf", own)
    # Written as text, since it gives one option twice.
    (folder / "scheduler.conf").write_text(_SCHEDULER.format(url=urls["dunnage"], token=TOKEN))
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.default = 127.0.0.1:{ports['rabbitmq']}\n"
        "distribution.listener.interface = 127.0.0.1\n"
        "log.console = true\n"
        "cluster_name = test\n"
    )
    (folder / "failing").touch()
    (folder / "inetrc").write_text('{lookup, [file]}.\n{host, {127,0,0,1}, ["localhost"]}.\n')
