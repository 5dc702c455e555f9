import json

import pytest


@pytest.fixture
def fleet(tmp_path):
    def write(count=3, *, migratable=True, cpu=1, **more):
        labels = {"node.kubernetes.io/instance-type": "m5"}
        nodes = [{"name": f"n{at}", "capacity": {"cpu": 40}, "labels": labels} for at in range(count)]
        workloads = [
            {"name": f"w{at}", "requests": {"cpu": cpu}, "node": f"n{at}", "migratable": migratable}
            for at in range(count)
        ]
        (path := tmp_path / "fleet.json").write_text(
            json.dumps({"nodes": nodes, "workloads": workloads} | more)
        )
        return path

    return write


def test_without_a_policy_it_says_what_consolidation_would_save(cli, fleet, tmp_path):
    (prices := tmp_path / "prices.yaml").write_text("m5: 0.25")
    out = cli("plan", fleet(), "--prices", prices).out
    assert "Consolidation would free 2 of the 3 nodes in use, and lower the cost by 0.50 (67%)." in out
    assert "0 moves" in out


def test_it_says_when_consolidation_is_off_and_when_no_price_is_known(cli, fleet):
    out = cli("plan", fleet(policy={"watermark": 0.9})).out
    assert "Consolidation is off. --consolidate shows what it would save.\nNo price is known." in out


def test_it_says_when_nothing_is_migratable_and_can_assume_otherwise(cli, fleet):
    assert "No workload is migratable" in cli("plan", fleet(migratable=False)).out
    assert "would free 2 of the 3" in cli("plan", fleet(migratable=False), "--migratable").out


def test_it_says_when_nodes_are_overloaded_and_takes_a_ratio(cli, fleet):
    assert "More cpu is reserved than is offered on 3 nodes" in cli("plan", fleet(cpu=50)).out
    assert "would free 2 of the 3" in cli("plan", fleet(cpu=50), "--overcommit", "cpu=4").out
    assert "did you mean 'cpu'" in cli("plan", fleet(), "--overcommit", "cpus=4", status=2).err
    assert "like cpu=4" in cli("plan", fleet(), "--overcommit", "4", status=2).err


def test_a_long_table_is_cut_unless_all_of_it_is_asked_for(cli, fleet):
    short, whole = (cli("plan", fleet(30), "--consolidate", *flags).out for flags in ([], ["--all"]))
    assert (short.count("is being emptied"), whole.count("is being emptied")) == (25, 29)
    assert "and 4 more, which --all lists" in short


def test_prices_that_are_wrong_or_missing_are_named(cli, fleet, tmp_path):
    (prices := tmp_path / "prices.yaml").write_text("m4: 1\nm5: cheap")
    assert "prices.yaml:2: m5: expected a number" in cli("plan", fleet(), "--prices", prices, status=2).err
    prices.write_text("m4: 1")
    assert "has no price for m5" in cli("plan", fleet(), "--prices", prices).err
