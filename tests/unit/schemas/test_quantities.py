import pytest
from hypothesis import given
from hypothesis import strategies as st

from dunnage_schemas.codec import decode, encode
from dunnage_schemas.quantities import MAX_AMOUNT, Duration, Resources, parse_amount
from tests.support.strategies import seeded


@pytest.mark.parametrize(
    ("resource", "written", "amount"),
    [
        ("cpu", 16, 16_000),
        ("cpu", "500m", 500),
        ("cpu", 0.1, 100),
        ("cpu", "100n", 1),
        ("memory", 1024, 1024),
        ("memory", "1.5Gi", 3 * 2**29),
        ("memory", "64GB", 64 * 10**9),
        ("memory", "64 GiB", 64 * 2**30),
        ("memory", "129e6", 129_000_000),
        ("hugepages-2Mi", "4Mi", 4 * 2**20),
        ("gpu", 0.46, 460),
        ("example.com/licence", "2k", 2_000_000),
    ],
)
def test_quantities_become_exact_base_units(resource, written, amount):
    assert parse_amount(resource, written) == amount


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (-1, "negative"),
        ("lots", "not a quantity"),
        ("1Qi", "not a quantity"),
        (float("nan"), "not a quantity"),
        (True, "not a quantity"),
        (None, "not a quantity"),
        ("1e99", "too large"),
        ("4Gi", "number of bytes"),
    ],
)
def test_a_bad_quantity_names_its_resource_and_cause(written, cause):
    with pytest.raises(ValueError, match=f"cpu: .*{cause}"):
        Resources.parse({"cpu": written})


@seeded(200)
@given(st.dictionaries(st.sampled_from(["cpu", "memory", "gpu"]), st.integers(0, MAX_AMOUNT)))
def test_any_amount_survives_being_written(amounts):
    assert decode(encode(Resources(amounts)), Resources) == amounts


@pytest.mark.parametrize(
    ("written", "seconds"), [(90, 90), ("1h30m", 5400), ("250ms", 0.25), ("0", 0), ("2d", 172_800)]
)
def test_durations_are_read_and_written_back(written, seconds):
    assert Duration.parse(written).total_seconds() == seconds
    assert Duration.parse(str(Duration.parse(written))).total_seconds() == seconds


@pytest.mark.parametrize("written", ["soon", "-5s", "", "5 minutes", None, "99999d"])
def test_a_bad_duration_is_refused(written):
    with pytest.raises(ValueError, match=r"duration|ten years"):
        Duration.parse(written)
