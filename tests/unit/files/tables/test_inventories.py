import pytest

from dunnage.engine.planners.dry_run import load
from dunnage.files.fleet import read_fleet
from dunnage.files.spreadsheet import write_csv
from dunnage.runtime.admin.views import node_view, workload_view
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.fleetfile import FleetFile
from tests.support.fleets import START, node, vm, workload


@pytest.fixture
def read(save):
    def read(section, content, warn=pytest.fail):
        return to_builtins(
            getattr(read_fleet(None, **{section: [save("t.csv", content)]}, warn=warn), section)
        )

    return read


@pytest.mark.parametrize(("mark", "memory"), [(",", '"262,144"'), (";", "262.144"), ("\t", "262144")])
def test_a_host_of_rvtools_offers_its_cores_and_not_its_sockets(read, mark, memory):
    header = "Host,Cluster,in Maintenance Mode,# CPU,# Cores,# Memory,# vCPUs,vRAM,Model".replace(",", mark)
    row = mark.join(["esx1", "Lab", "True", "2", "48", memory, "90", "1", "R750"])
    assert read("nodes", f"{header}\n{row}", warn=lambda _: None) == [
        {
            "name": "esx1",
            "capacity": {"cpu": 48, "memory": "256Gi"},
            "labels": {"cluster": "Lab"},
            "cordoned": True,
        }
    ]


def test_the_vms_of_rvtools_keep_their_hosts_and_clusters_and_templates_are_left_out(read):
    content = """
        VM,Powerstate,Template,CPUs,Memory,Disks,Cluster,Host
        web,poweredOn,False,2,"4,096",1,Lab,esx1
        golden,poweredOff,True,2,512,1,Lab,esx1
        old,poweredOff,False,1,512,1,,esx2
    """
    warnings = []
    assert read("workloads", content, warnings.append) == [
        {
            "name": "web",
            "requests": {"cpu": 2, "memory": "4Gi"},
            "node": "esx1",
            "selector": {"cluster": "Lab"},
        },
        {"name": "old", "requests": {"cpu": 1, "memory": "512Mi"}, "node": "esx2", "stopped": True},
    ]
    assert warnings == ["t.csv:3: templates do not run, so they are left out (1)"]


def test_a_hypervisor_of_openstack_offers_its_totals(read):
    content = (
        "ID,Hypervisor Hostname,State,vCPUs Used,vCPUs,Memory MB Used,Memory MB\n7,c1,down,3,32,512,2048"
    )
    warnings = []
    assert read("nodes", content, warnings.append) == [
        {"name": "c1", "capacity": {"cpu": 32, "memory": "2Gi"}, "ready": False}
    ]
    assert warnings == ["t.csv:1: ignoring unknown columns 'vCPUs Used', 'Memory MB Used'"]


def test_the_usual_titles_of_a_sheet_are_understood(read):
    assert read("nodes", "Hostname;Rack;Cores;RAM (GB);Status;Price\nh1;R1;8;96;Maintenance;0,5") == [
        {
            "name": "h1",
            "capacity": {"cpu": 8, "memory": "96Gi"},
            "labels": {"rack": "R1", "dunnage/price": "0.5"},
            "cordoned": True,
        }
    ]
    assert read("workloads", "VM name,vCPUs,host,Tenant,label:app\nw,2,h1,shop,pg") == [
        {"name": "w", "requests": {"cpu": 2}, "node": "h1", "project": "shop", "labels": {"app": "pg"}}
    ]


def test_a_common_word_gives_way_to_our_own_title(read):
    warnings = []
    assert read("nodes", "Hostname,name,cpu\nx.example,x,1", warnings.append)[0]["name"] == "x"
    assert warnings == ["t.csv:1: ignoring unknown column 'Hostname'"]


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["04/05/2026", "25/12/2026"], "2026-05-04T00:00:00Z"),
        (["4/5/2026 12:30 AM", "12/25/2026"], "2026-04-05T00:30:00Z"),
        (["4.5.2026 8:00:05 pm", "25.12.2026"], "2026-05-04T20:00:05Z"),
        (["05-05-2026", "2026-01-31"], "2026-05-05T00:00:00Z"),
    ],
)
def test_a_column_of_dates_is_read_in_the_order_that_its_values_show(read, cells, first):
    rows = "".join(f"\nw{number},1,{cell}" for number, cell in enumerate(cells))
    assert read("workloads", f"name,cpu,createdAt{rows}")[0]["createdAt"] == first


def test_what_get_writes_is_read_back(read):
    host = node("=n1", gpu=2, labels={"a.b/c": "[x]"}, taints=[{"key": "k"}], overcommit={"cpu": 1.125})
    group, tolerations = {"name": "g", "policy": "anti-affinity"}, [{"operator": "Exists"}]
    workloads = (
        vm("a", 1, "=n1", gpu=0.5, devices={"gpu": [1]}, group=group, tolerations=tolerations, priority=-3),
        workload("b", "500m", selector={"zone": ["x", "y"], "os": "-"}, gang={"name": "t", "min": 1}),
        vm(
            "c",
            4,
            "=n1",
            reserved={"cpu": 2},
            step={"cpu": 1},
            createdAt="2020-01-02T03:04:05Z",
            runtime="2h",
        ),
    )
    state = load(FleetFile(nodes=(host,), workloads=workloads), START)
    for section, view, given in ("nodes", node_view, [host]), ("workloads", workload_view, workloads):
        written = write_csv(to_builtins([view(state, each) for each in state.tables[section].values()]))
        assert read(section, written) == to_builtins(list(given))


def test_column_says_what_any_other_title_means(cli, save):
    nodes = save("n.csv", "Gerät;Kerne;CPUs\nh1;8;2")
    flags = "--column", "gerät=name", "--column", "Kerne=cpu", "--column", "CPUs="
    assert cli("capacity", "--nodes", nodes, *flags, "--fit", "cpu=1", "-o", "json").json["fit"] == 8
    for wrong, message in ("Kern=cpu", "has that title"), ("cpu=Kerne", "no column 'Kerne'"), ("x", "TITLE="):
        assert message in cli("plan", "--nodes", nodes, *flags, "--column", wrong, status=2).err


def test_all_faults_of_a_header_are_reported_at_once(cli, save):
    error = cli("plan", "--nodes", save("n.csv", "machine,cpu,memroy,Cores\na,1,2,3"), status=2).err
    assert [line.split(";")[0].split(",")[0] for line in error.splitlines()] == [
        "error: n.csv:1: the header has 3 faults:",
        "  column memroy: unknown column",
        "  column Cores: says the same as the earlier column 'cpu'",
        "  there is no name column",
    ]
