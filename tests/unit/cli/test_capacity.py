"""`dunnage capacity` on a file."""

import pytest

FLEET = """
policy: {overcommit: [{hasTrait: SSD, overcommit: {cpu: 2}}]}
nodes:
  - {name: a1, capacity: {cpu: 8, memory: 64Gi}, labels: {rack: a}, traits: [SSD]}
  - {name: b1, capacity: {cpu: 8, memory: 64Gi}, labels: {rack: b}}
  - {name: c1, capacity: {cpu: 8, memory: 64Gi}, labels: {rack: c}, taints: [{key: spot}]}
workloads:
  - {name: db, requests: {cpu: 12, memory: 1500Mi}, node: a1}
"""


@pytest.fixture
def capacity(cli, tmp_path):
    (path := tmp_path / "fleet.yaml").write_text(FLEET)
    return lambda words, **status: cli("capacity", path, *words.split(), **status)


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("", 3),
        ("--selector rack=a|c", 1),
        ("--trait SSD", 1),
        ("--trait !SSD", 2),
        ("--toleration spot", 5),
    ],
)
def test_options_choose_the_nodes_and_the_policys_ratios_count(capacity, words, count):
    assert capacity(f"--fit cpu=4,memory=1GiB {words} -o json").json["fit"] == count


def test_it_exits_with_1_if_a_workload_is_stranded(capacity):
    assert capacity("--lose rack=b -o json").json["displaced"] == []
    assert capacity("--lose rack=a -o json", status=1).json["stranded"] == ["db"]
    printed = capacity("--lose-each rack", status=1).out
    assert "The worst is a, which strands 1 (12 cpu, 1.5Gi memory)." in printed
    assert "db        0 of 2 nodes fit: 1 with the taint spot, 1 short of cpu" in printed


def test_with_no_question_it_shows_what_is_left(capacity):
    assert ["cpu", "32", "12", "20", "8"] in map(str.split, capacity("").out.splitlines())


def test_a_likely_slip_gets_a_warning(capacity):
    warnings = capacity("--fit cpus=1,memory=64").err
    assert "no node has any cpus; did you mean 'cpu'?" in warnings
    assert "did you mean 64Mi or 64Gi?" in warnings


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--fit 16", "--fit: '16' is not KEY=VALUE"),
        ("--fit cpu=0", "--fit: ask for more than 0"),
        ("--fit cpu=-1", "--fit: cpu: '-1' is negative"),
        ("--fit cpu=1,cpu=2", "--fit: 'cpu' is given twice"),
        ("--fit cpu=1 --toleration a:Never", "Invalid enum value 'Never'"),
        ("--fit cpu=1 --lose-each rack", "give either --fit or --lose-each"),
        ("--project a", "--project goes with --fit"),
        ("--lose rack", "--lose: 'rack' is not KEY=VALUE"),
        ("--lose rack=z", "no node has the label 'rack=z'; there are: a, b, c"),
    ],
)
def test_a_bad_question_is_refused(capacity, words, cause):
    assert cause in capacity(words, status=2).err
