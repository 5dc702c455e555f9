"""Reading manifests, from files, from a cluster and in the webhook."""

import json

import pytest
import yaml

from dunnage.platforms.openstack.cortex.manifests import extension
from dunnage.platforms.openstack.cortex.routes import review
from dunnage.platforms.openstack.cortex.sources import read_files, read_objects
from tests.support.cortex import GENERAL, KVM, Region, binpack, host, manifest, server, step
from tests.support.live import EXAMPLES


@pytest.fixture
def written(tmp_path):
    def write(*documents, name="pipelines.yaml"):
        text = (
            documents[0] if isinstance(documents[0], str) else yaml.safe_dump_all(documents, sort_keys=False)
        )
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def admitted(tree):
    return review(json.dumps({"request": {"uid": "u1", "object": tree}}).encode())["response"]


def names(reading):
    return [one.name for one in reading.manifests]


def test_examples_load_without_a_warning_and_balance_or_pack_by_flavor():
    reading = read_files([EXAMPLES / "cortex"])
    assert (len(reading.manifests), reading.warnings, reading.faults) == (6, [], {})
    region = Region([host(name, traits=["CUSTOM_HANA_EXCLUSIVE_HOST"]) for name in "ab"], server("x", "a"))
    region.see(extension("files", reading.manifests))
    hana, vmware = {"trait:CUSTOM_HANA_EXCLUSIVE_HOST": "required"}, "vmware vcenter server"
    assert (region.peek("a b", specs=KVM), region.peek("b a", specs=KVM | hana)) == ("b a", "a b")
    assert region.peek("a b", specs={"capabilities:hypervisor_type": vmware}) == "b a"
    assert region.state.policy.steal.above == 20


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        ({"createHistory": False}, "spec.createHistory: this field is unknown and ignored"),
        ({"weighers": [binpack() | {"multipler": 2}]}, "did you mean 'multiplier'?"),
        ({"weighers": [step("kvm_binpak")]}, "no weigher named 'kvm_binpak', so it is skipped; did you mean"),
        ({"detectors": [step("other")]}, "no detector named 'other'"),
        ({"filters": [step("filter_quota_enforcement", enforce=True)]}, "only the fleet's own quotas"),
        ({"filters": [step("filter_has_enough_capacity", lockReserved=True)]}, "ignores lockReserved"),
        ({"filters": [step("filter_has_enough_capacity", ignoredReservationTypes=["x"])]}, "is always kept"),
        ({"schedulingDomain": "cinder", "filters": [step("theirs")]}, "skipped, since it is for cinder"),
    ],
)
def test_what_is_skipped_gets_one_warning_everywhere(written, spec, warning):
    tree = manifest(**spec)
    from_file, response = read_files([written(tree)]), admitted(tree)
    assert (from_file.faults, response["allowed"], response["uid"]) == ({}, True, "u1")
    for (told,) in (from_file.warnings, read_objects([tree]).warnings, response["warnings"]):
        assert warning in told


def weighing(name="kvm_binpack", **params):
    return {"weighers": [step(name, **params)]}


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        (
            {"filters": [step("filter_corect_az")]},
            "spec.filters[0]: there is no filter named 'filter_corect_az'; did",
        ),
        ({"filters": [step("filter_external_customer")]}, "domainNamePrefixes is missing"),
        ({"filters": [step("filter_correct_az", zone=1)]}, "filter_correct_az has no parameters"),
        ({"filters": [step("filter_exclude_hosts", excludeHosts=["a"])]}, "did you mean 'excludedHosts'"),
        ({"filters": [step("filter_correct_az")] * 2}, "named twice"),
        ({"filters": "filter_correct_az"}, "spec.filters: expected a list"),
        ({"filters": [step("filter_exclude_hosts", excludedHosts=["h" * 10**5])]}, "spec: it is longer than"),
        (weighing(), "resourceWeights is missing"),
        (weighing(resourceWeights={"disk": 1}), "'disk' is not one of cpu, memory"),
        (weighing(resourceWeights={"cpu": 0}), "a weight is 0"),
        (weighing(resourceWeights={"cpu": -1.5}), "must be at least 0"),
        (weighing("vmware_anti_affinity_noisy_projects"), "UpperBound must differ"),
        (
            {"weighers": [{"name": "kvm_binpack", "params": [{"key": "resourceWeights"}]}]},
            "exactly one value",
        ),
        ({"weighers": [binpack("much")]}, "spec.weighers[0].multiplier: expected a number"),
        ({"type": "detector", "weighers": [binpack()]}, "a detector pipeline cannot have weighers"),
        ({"type": "weigher"}, "spec.type: 'weigher' is not one of"),
        ({"schedulingDomain": "Nova"}, "did you mean 'nova'"),
        ({"schedulingDomain": None}, "schedulingDomain is missing"),
    ],
)
def test_fault_is_refused_in_the_same_words_everywhere(written, spec, fault):
    tree = manifest(**spec)
    from_file, response = read_files([written(tree, manifest("good"))]), admitted(tree)
    assert (names(from_file), from_file.complete, response["allowed"]) == (["good"], True, False)
    for told in (
        from_file.faults[GENERAL],
        read_objects([tree]).faults[GENERAL],
        response["status"]["message"],
    ):
        assert fault in told


def test_fault_in_a_file_has_its_line(written):
    path = written(manifest("first"), manifest(filters=[{"name": "filter_correct_az"}, {"name": "nonsense"}]))
    line = path.read_text().splitlines().index("  - name: nonsense") + 1
    assert read_files([path]).faults[GENERAL].startswith(f"{path}:{line}: spec.filters[1]: ")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "holds no Pipeline"),
        ("kind: [", "not valid YAML"),
        ("{{- if .Values.kvm.enabled }}\nkind: Pipeline\n{{- end }}", "template"),
        ("- a list", "has no kind"),
        (json.dumps(manifest() | {"metadata": {}}), "name is missing"),
    ],
)
def test_file_that_may_hide_any_pipeline_makes_the_reading_incomplete(written, text, fault):
    reading = read_files([written(text)])
    assert not reading.complete
    assert fault in "".join(reading.faults.values())


def test_other_objects_are_passed_over_but_a_slip_in_the_kind_is_not(written):
    service = {"apiVersion": "v1", "kind": "Service", "spec": {}}
    listed = {"kind": "List", "items": [manifest("listed") | {"status": {"conditions": []}}]}
    reading = read_files([written(service, listed, manifest("slip", filters=[]) | {"kind": "Pipelien"})])
    assert (names(reading), list(reading.faults)) == (["listed"], ["slip"])


def test_name_that_is_given_twice_puts_neither_in_force(written, tmp_path):
    written(manifest(), manifest("single"), name="a.yaml")
    written(json.dumps(manifest()), name="b.json")
    written("not: [read", name=".hidden.yaml")
    reading = read_files([tmp_path])
    assert names(reading) == ["single"]
    assert f"is also at {tmp_path}/a.yaml:1" in reading.faults[GENERAL]


def test_webhook_allows_a_deletion():
    assert admitted(None)["allowed"]
