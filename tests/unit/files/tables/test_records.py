import pytest

from dunnage.files.errors import BadFile
from dunnage.files.fleet import read_fleet
from dunnage_schemas.codec import to_builtins


@pytest.fixture
def read(save):
    def read(section, content, warn=pytest.fail):
        fleet = read_fleet(None, **{section: [save("t.csv", content)]}, warn=warn)
        return to_builtins(getattr(fleet, section))

    return read


def test_node_columns_fill_their_fields(read):
    content = """
        name,cpu,memory,gpu,device:fpga,resource:ips,label:Zone,traits,taints,overcommit:cpu,ready,pool
        010,16,64Gi,2,0,8,no,A|B,db=x:NoExecute|slow,1.5,0,general
    """
    assert read("nodes", content) == [
        {
            "name": "010",
            "capacity": {"cpu": 16, "memory": "64Gi", "ips": 8},
            "devices": {"gpu": 2},
            "labels": {"Zone": "no"},
            "traits": ["A", "B"],
            "taints": [
                {"key": "db", "value": "x", "effect": "NoExecute"},
                {"key": "slow", "value": "", "effect": "NoSchedule"},
            ],
            "overcommit": {"cpu": 1.5},
            "ready": False,
            "pool": "general",
        }
    ]


def test_workload_columns_fill_their_fields(read):
    content = """
        name,cpu,gpu,step:cpu,selector:a,selector:b,tolerations,group,maxPerNode,priority,migratable,created_at
        w,500m,0.25,250m,x,y|z,db=x|*,db,2,-5,YES,2026-01-02
    """
    assert read("workloads", content) == [
        {
            "name": "w",
            "requests": {"cpu": "500m", "gpu": 0.25},
            "step": {"cpu": "250m"},
            "selector": {"a": "x", "b": ["y", "z"]},
            "tolerations": [{"key": "db", "value": "x"}, {"operator": "Exists"}],
            "group": {"name": "db", "policy": "anti-affinity", "maxPerNode": 2},
            "priority": -5,
            "migratable": True,
            "createdAt": "2026-01-02T00:00:00Z",
        }
    ]


def test_openb_nodes_have_devices_only_where_there_are_gpus(read):
    assert read("nodes", "sn,cpu_milli,memory_mib,gpu,model\na,32000,1024,0,\nb,500,512,2,T4") == [
        {"name": "a", "capacity": {"cpu": 32, "memory": "1Gi"}},
        {
            "name": "b",
            "capacity": {"cpu": "500m", "memory": "512Mi"},
            "devices": {"gpu": 2},
            "labels": {"model": "T4"},
        },
    ]


def test_openb_rows_are_pending_and_share_only_a_single_gpu(read):
    content = """
        name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time
        a,1000,0,0,0,,LS,Running,9,1
        b,1000,0,1,460,T4|V100|T4,LS,Running,0,1
        c,1000,0,4,1000,T4,BE,Failed,0,1
    """
    assert read("workloads", content) == [
        {"name": "a", "requests": {"cpu": 1}},
        {"name": "b", "requests": {"cpu": 1, "gpu": 0.46}, "selector": {"model": ["T4", "V100"]}},
        {"name": "c", "requests": {"cpu": 1, "gpu": 4}, "selector": {"model": ["T4"]}},
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffname,cpu,memory\r\nné,1.5,2.5Gi\r\n",
        "name\tcpu\tmemory\r\nné\t1,5\t2,5Gi\r\n".encode("utf-16"),
        "sep=;\nname;cpu;memory\nné;1,5;2,5 Gi",
        'name,cpu,memory\nné,"1,5","2,5Gi"',
        ' NAME , CPU , Memory (GiB) \n "né" , 1.5 , 2.5 ',
        "Our nodes, March\n,,\nname,cpu,memory\n\n# a remark\nné,1.5,2.5Gi\n,,\nname,cpu,memory\n",
        "name,cpu,memory\nné,1.5,2.5Gi,",
        "name,cpu,RAM \uff08GB\uff09\nné,1.5,2.5 GB",
    ],
)
def test_spreadsheet_habits_give_the_same_node(read, content):
    assert read("nodes", content) == [{"name": "né", "capacity": {"cpu": "1500m", "memory": "2560Mi"}}]


@pytest.mark.parametrize("cell", ["1,048,576", "1.048.576", "1 048 576", "1'048'576", "1.048.576,0"])
def test_thousands_separators_are_read_where_they_can_be_nothing_else(read, cell):
    assert read("nodes", f"name;memory_mib\na;{cell}")[0]["capacity"] == {"memory": "1Ti"}


@pytest.mark.parametrize(
    ("section", "content", "message"),
    [
        ("nodes", "name,cpu,memory\na,1,64Qi", "2: column memory: '64Qi' is not a quantity"),
        ("nodes", 'name,cpu\na,"1,500"', "2: column cpu: '1,500' is ambiguous"),
        ("nodes", "name;cpu\na;1.500", "2: column cpu: '1.500' is ambiguous"),
        ("nodes", "name\tcpu\na\t1.500\nb\t0,5", "2: column cpu: '1.500' is ambiguous"),
        ("nodes", "name,cpu,pool\na,1,\nb,1,5,", "3: this row has 4 cells and the header has 3"),
        ("nodes", 'name,cpu\n"a,1\nb,1', "2: not valid CSV"),
        ("nodes", "name,memory_mib\na,1Gi", "2: column memory_mib: expected a number without a unit"),
        ("nodes", "name,gpu\na,0.5", "2: column gpu: expected a whole number"),
        ("nodes", "name,cpu\né,1".encode("cp1252"), "2: byte 0xE9 in column 1 is not valid UTF-8; save the"),
        ("nodes", "name,cpu\n,1", "2: name is missing"),
        ("nodes", "name,cpu\na,1\nTotal,1", "3: column name: 'Total' looks like a row of totals"),
        ("nodes", "name,cpu\na,1\nExported today,", "3: this row has no amount of any resource"),
        ("nodes", "name,cpu,memroy", "1: column memroy: unknown column; did you mean 'memory'?"),
        ("nodes", "name,CPUs,Cores", "1: column Cores: says the same as the earlier column 'CPUs'"),
        ("nodes", "name,cpu,Status\na,1,retired", "2: column Status: expected a state such as up"),
        ("nodes", "name;Memory MB\na;512.000", "2: column Memory MB: '512.000' is ambiguous"),
        ("nodes", "VM,Powerstate,CPUs,Memory", "1: this looks like a file of workloads, not nodes"),
        ("workloads", "name,cpu,ESXi host", "1: column ESXi host: if this is where each workload runs"),
        ("workloads", "name,cpu,createdAt\na,1,13/01/2026\nb,1,01/13/2026", "2: column createdAt: '13/"),
        ("nodes", "name,cpu,labels:a", "1: column labels:a: unknown column; did you mean 'label:a'?"),
        ("nodes", "NAME,CPU,LABEL:ZONE", "1: column LABEL:ZONE: case matters after the colon"),
        ("nodes", "name,cpu,cpu_milli", "1: column cpu_milli: says the same as the earlier column 'cpu'"),
        ("nodes", "machine,cpu", "1: there is no name column"),
        ("nodes", "name,pool", "1: there is no column for a resource"),
        ("nodes", "a,1\nb,2", "1: expected a CSV header"),
        ("nodes", "name,cpu,node", "1: this looks like a file of workloads, not nodes"),
        ("workloads", "sn,cpu_milli,gpu,model", "1: this looks like a file of nodes, not workloads"),
        ("workloads", "name,cpu,node\na,1,N/A", "2: column node: 'N/A' may be a name or stand for nothing"),
        ("workloads", "name,cpu,group\na,1,db", "2: column group: a group needs a groupPolicy"),
        ("workloads", "name,cpu,createdAt\na,1,01/02/2026", "2: column createdAt: '01/02/2026' is ambiguous"),
        ("workloads", "name,num_gpu,gpu_milli\na,0,500", "2: column gpu_milli: 500 contradicts"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(read, section, content, message):
    with pytest.raises(BadFile) as caught:
        read(section, content)
    assert str(caught.value).startswith(f"t.csv:{message}")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("name,cpu,owner,notes\né,1,x,y", "1: ignoring unknown columns 'owner', 'notes'"),
        (",name,cpu\n0,é,1", "1: ignoring unknown column number 1 (no title)"),
        ("name,cpu,pool\né,1", "2: this row has 2 cells and the header has 3"),
        ("name,cpu,memory\né,1,", "2: column memory: empty, so this node offers no memory"),
        ("name,cpu\né,1\n#b,1", "3: rows that start with # are comments"),
        ("b,1\nname,cpu\né,1", "1: ignored, because the header is on line 2"),
    ],
)
def test_what_is_skipped_or_assumed_gets_a_warning(read, content, warning):
    warnings = []
    assert read("nodes", content, warnings.append) == [{"name": "é", "capacity": {"cpu": 1}}]
    assert len(warnings) == 1
    assert warnings[0].startswith(f"t.csv:{warning}")
