"""Cluster Autoscaler's flags, file and variables. Nothing here signs in."""

import pytest

from dunnage.files.errors import BadFile
from dunnage.platforms.oci.cluster_autoscaler_config import merged_settings
from dunnage.platforms.oci.settings import OciSettings
from dunnage_schemas.codec import convert

POOL, OTHER = (f"ocid1.instancepool.oc1.phx.{name}" for name in ("aaaa", "bbbb"))
COMPARTMENT = "ocid1.compartment.oc1..aaaa"
NODES = (f"1:10:{POOL}",)
INI = f"""[Global]
compartment-id = {COMPARTMENT}
region = uk-london-1
refresh-interval = 1m30s
use-non-member-annotation = true
"""


def whole(settings=None, environment=None, **flags):
    flags = flags if "discoveries" in flags else {"nodes": NODES} | flags
    return merged_settings(convert(settings or {}, OciSettings), environment or {}, lambda _: None, **flags)


@pytest.fixture
def ini(tmp_path):
    def write(text):
        (tmp_path / "oci.ini").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "oci.ini"

    return write


def told(settings):
    return (
        settings.compartment_id,
        settings.region,
        settings.refresh_seconds,
        settings.use_non_member_annotation,
    )


def test_nodes_gives_a_pool_its_bounds_and_leaves_its_other_settings():
    listed = {"pools": [{"id": POOL, "name": "web", "max": 3, "cost": 2}]}
    pools = whole(listed, nodes=[*NODES, f"0:2:{OTHER}"]).pools
    assert [(one.id, one.name, one.min, one.max, one.cost) for one in pools] == [
        (POOL, "web", 1, 10, 2),
        (OTHER, None, 0, 2, None),
    ]


def test_auto_discovery_is_read_in_any_order():
    (rule,) = whole(
        discoveries=[f"max:5,instancepoolTags:a=b:c&ns.key=v,min:1,compartmentId:{COMPARTMENT}"]
    ).discover
    assert (rule.compartment_id, rule.tags, rule.min, rule.max) == (
        COMPARTMENT,
        {"a": "b:c", "ns.key": "v"},
        1,
        5,
    )


RULE = f"compartmentId:{COMPARTMENT},instancepoolTags:a=b,min:0,max:5"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"nodes": []}, "no pool is named"),
        ({"nodes": [POOL]}, "write it as MIN:MAX:OCID"),
        ({"nodes": [f"-1:2:{POOL}"]}, "whole numbers"),
        ({"nodes": [f"3:2:{POOL}"]}, r"min \(3\) is above max \(2\)"),
        ({"nodes": ["1:2:ocid1.nodepool.oc1.phx.aaaa"]}, "is an OKE node pool"),
        ({"nodes": [f"1:2:{POOL}/../instances"]}, "is not the OCID of an instance pool"),
        ({"nodes": NODES * 2}, "is listed twice"),
        ({"nodes": NODES, "discoveries": [RULE]}, "not both"),
        ({"discoveries": [RULE.replace(",max:5", "")]}, "it lacks max"),
        ({"discoveries": [RULE.replace("a=b", "a")]}, "write instancepoolTags as"),
        ({"discoveries": [RULE.replace("poolTags", "PoolTags")]}, "did you mean .instancepoolTags"),
        ({"discoveries": [RULE.replace("instancepool", "nodepool")]}, "OKE node pools"),
        ({"discoveries": [RULE.replace(COMPARTMENT, "prod")]}, "is not the OCID of a compartment"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, cause):
    with pytest.raises(ValueError, match=cause):
        whole(**flags)


@pytest.mark.parametrize(
    "text",
    [
        INI,
        INI.replace("\n", "\r\n").encode("utf-16"),
        "\ufeff; a comment\n" + INI.replace("\n", "  # why\n\t"),
        INI.replace("Global", "global").replace("region = uk-london-1", 'Region="uk-london-1"'),
        INI.replace("1m30s", "90000000000").replace(" = true", ""),
    ],
)
def test_the_cloud_config_is_read_as_people_write_it(ini, text):
    assert told(whole(cloud_config=ini(text))) == (COMPARTMENT, "uk-london-1", 90, True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[Global]\n", "", r"1\b.*must start with \[Global\]"),
        ("[Global]", "[DEFAULT]", r"the only section is \[Global\]"),
        ("region =", "regoin =", r"3\b.*did you mean .region"),
        ("region =", "region:", r"3\b.*write key = value"),
        ("uk-london-1", "evil.example/", r"3\b.*is not a region"),
        ("1m30s", "120", r"4\b.*has no unit"),
        ("= true", "= maybe", r"5\b.*neither true nor false"),
        ("region = uk-london-1", "region = a\nregion = b", r"4\b.*given twice"),
    ],
)
def test_a_bad_cloud_config_is_refused_with_its_line(ini, old, new, cause):
    with pytest.raises(BadFile, match=cause):
        whole(cloud_config=ini(INI.replace(old, new)))


def test_the_settings_win_over_the_cloud_config_and_that_over_the_variables(ini):
    variables = {
        "OCI_COMPARTMENT_ID": "ocid1.tenancy.oc1..bbbb",
        "OCI_REGION": "us-ashburn-1",
        "OCI_REFRESH_INTERVAL": "5m",
        "OCI_USE_NON_POOL_MEMBER_ANNOTATION": "true",
    }
    assert told(whole()) == (None, None, 120, None)
    assert told(whole({}, variables)) == ("ocid1.tenancy.oc1..bbbb", "us-ashburn-1", 300, True)
    settings = {"cloudConfig": str(ini(INI)), "region": "eu-paris-1"}
    assert told(whole(settings, variables)) == (COMPARTMENT, "eu-paris-1", 90, True)


def test_the_config_file_may_come_from_its_variable():
    variables = {"OCI_CONFIG_FILE": "mounted"}
    assert [whole(one, variables).config_file for one in ({}, {"configFile": "own"})] == ["mounted", "own"]


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match=r"^OCI_REFRESH_INTERVAL: "):
        whole({}, {"OCI_REFRESH_INTERVAL": "soon"})


@pytest.mark.parametrize(
    ("variables", "line", "auth"),
    [
        ({}, "", None),
        ({"OCI_USE_INSTANCE_PRINCIPAL": "false", "OCI_USE_WORKLOAD_IDENTITY": ""}, "", None),
        ({"OCI_RESOURCE_PRINCIPAL_VERSION": "2.2"}, "use-instance-principals = false", None),
        ({"OCI_USE_INSTANCE_PRINCIPAL": "true"}, "", "instancePrincipal"),
        ({}, "use-instance-principals = true", "instancePrincipal"),
        ({"OCI_USE_WORKLOAD_IDENTITY": "true", "OCI_USE_INSTANCE_PRINCIPAL": "true"}, "", "workloadIdentity"),
        ({"OCI_USE_WORKLOAD_IDENTITY": "true"}, "use-instance-principals = true", "workloadIdentity"),
    ],
)
def test_a_principal_is_chosen_only_when_it_is_configured(ini, variables, line, auth):
    assert whole({}, variables, cloud_config=ini(INI + line)).auth == auth
    assert whole({"auth": "configFile"}, variables, cloud_config=ini(INI + line)).auth == "configFile"


@pytest.mark.parametrize("endpoint", ["http://iaas.example", "https://user:pw@iaas.example", "iaas.example"])
def test_signed_requests_go_only_to_https_or_this_machine(endpoint):
    with pytest.raises(ValueError, match="endpoint is not an address"):
        OciSettings(endpoint=endpoint)
