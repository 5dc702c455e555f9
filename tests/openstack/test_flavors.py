"""Dunnage reads flavors and images as Nova's own functions do."""

import json
import subprocess
from itertools import product
from pathlib import Path

import pytest

from dunnage.platforms.openstack.base import payloads
from dunnage.platforms.openstack.translate import flavors
from dunnage.platforms.openstack.translate.mobility import why_pinned
from dunnage.platforms.openstack.translate.operators import matches
from tests.openstack.cloud.configuration import INSTALLED

UEFI = {"hw_firmware_type": "uefi", "hw_machine_type": "q35"}
REALTIME = {"hw:cpu_policy": "mixed", "hw:cpu_realtime": "yes"}
EMULATOR = {"hw:emulator_threads_policy": "isolate"}
# Pairs of extra specs and image properties. Each of the first list is combined with each of the second.
CPUS = [
    ({}, {}),
    ({"hw:cpu_policy": "dedicated"}, {}),
    ({"hw:cpu_policy": "dedicated", "hw:cpu_thread_policy": "isolate"} | EMULATOR, {}),
    ({}, {"hw_cpu_policy": "dedicated", "hw_cpu_thread_policy": "require"}),
    ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "0-2,^1"} | EMULATOR, {}),
    (REALTIME | {"hw:cpu_realtime_mask": "^0"}, {}),
    (REALTIME | {"hw:cpu_realtime_mask": "^0-1"}, {"hw_cpu_realtime_mask": "3"}),
    (REALTIME | EMULATOR, {}),
    ({"resources:PCPU": "5"} | EMULATOR, {}),
    ({"resources1:PCPU": "4", "trait1:CUSTOM_A": "required"}, {}),
    ({"resources1:VCPU": "1", "resources_b:VCPU": "3", "trait_b:CUSTOM_B": "forbidden"}, {}),
    ({"resources:VCPU": "0", "resources:CUSTOM_METAL": "1"}, {}),
]
OTHERS = [
    ({}, {}),
    ({"resources2:MEMORY_MB": "512", "resources:DISK_GB": "0", "resources:VGPU": "1"}, {}),
    ({"trait:CUSTOM_C": "forbidden", "resources:VGPU": "many"}, {"trait:CUSTOM_D": "required"}),
    ({"hw:mem_encryption": "True"}, UEFI),
    ({"hw:mem_encryption": "false"}, {}),
    ({}, UEFI | {"hw_mem_encryption": "true", "hw_mem_encryption_model": "amd-sev-es"}),
    ({"hw:tpm_version": "1.2"}, {}),
    ({"hw:tpm_secret_security": "host"}, {"hw_tpm_version": "2.0", "hw_tpm_model": "tpm-crb"}),
    ({"hw:tpm_version": "2.0", "hw:tpm_secret_security": "deployment"}, {}),
    ({"hw:pmem": "4GB, 4GB,x-large", "hw:maxphysaddr_mode": "emulate", "hw:sound_model": "virtio"}, {}),
    ({"hw:pci_numa_affinity_policy": "socket", "hw:ephemeral_encryption": "true"}, {}),
    ({}, UEFI | {"os_secure_boot": "required", "hw_firmware_stateless": "true"}),
    *(({"hw:mem_page_size": size}, {}) for size in ("small", "any", "large", "4", "2048", "2MB", "1GiB")),
    ({"hw:mem_page_size": "any"}, {"hw_mem_page_size": "1GB"}),
]
FLAVORS = [{"specs": cpus[0] | rest[0], "image": cpus[1] | rest[1]} for cpus, rest in product(CPUS, OTHERS)]
SIGNS = ("", "=", "==", "!=", ">=", "<=", "s==", "s!=", "s<", "s<=", "s>", "s>=", "<in>", "<all-in>", "<or>")
SPECS = [
    [value, f"{sign} {words}".strip()]
    for value, sign, words in product(("2", "10", "2.0"), SIGNS, ("2", "1 0", "3 <or> 10"))
]


@pytest.fixture(scope="module")
def nova(tmp_path_factory):
    command = INSTALLED / "openstack/bin/python", Path(__file__).parent / "cloud/reading.py"
    variables = {
        "TEST_CLOUD": str(tmp_path_factory.mktemp("reading")),
        "OS_NOVA_DISABLE_EVENTLET_PATCHING": "1",
    }
    asked = json.dumps({"flavors": FLAVORS, "specs": SPECS})
    done = subprocess.run(command, input=asked, env=variables, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def groups(specs, image, pinning):
    flavor = flavors.Flavor(4, 1024, 10, 2, 100, specs)
    found = flavors.request_groups(flavor, image, volume_backed=False, pinning=pinning)
    return {
        suffix: [group.resources, sorted(group.required), sorted(group.forbidden)]
        for suffix, group in found.items()
    }


def test_both_requests_to_placement_are_novas(nova):
    for asked, read in zip(FLAVORS, nova["flavors"], strict=True):
        assert groups(**asked, pinning=True) == read["groups"], asked
        fallback = groups(**asked, pinning=False) if flavors.may_fall_back(**asked) else None
        assert fallback == read["fallback"], asked


def test_the_plug_in_sends_each_property_of_an_image_that_changes_the_amounts(nova):
    for asked, read in zip(FLAVORS, nova["flavors"], strict=True):
        found = groups(asked["specs"], read["sent"], pinning=True)
        for suffix, (amounts, *_) in read["groups"].items():
            assert found[suffix][0] == amounts, asked


def test_exactly_the_servers_that_nova_refuses_to_live_migrate_are_pinned(nova):
    for asked, read in zip(FLAVORS, nova["flavors"], strict=True):
        flavor = payloads.Flavor(vcpus=4, ram=1024, extra_specs=asked["specs"])
        server = payloads.Server(id="s", status="ACTIVE", host="h", flavor=flavor)
        assert (why_pinned(server, "live", asked["image"]) is None) == read["migratable"], asked


def test_page_sizes_are_novas(nova):
    # Nova writes `small`, `large` and `any` as -1, -2 and -3.
    named = {None: None, -1: None, -2: "large", -3: None, 4: None}
    for asked, read in zip(FLAVORS, nova["flavors"], strict=True):
        pages = read["pages"]
        assert flavors.huge_page_size(**asked) == (named[pages] if pages in named else str(int(pages))), asked


def test_operators_are_novas(nova):
    assert [matches(*pair) for pair in SPECS] == nova["specs"]
