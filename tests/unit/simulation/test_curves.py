from dunnage.simulation.curves import SLICES, Curve


def test_brief_spike_shows_in_its_slices_peak_and_in_proportion_in_its_mean():
    curve = Curve(until=SLICES * 10)
    for seconds, value in (10, 8), (15, 0):
        curve.set(seconds, value)
    assert curve.peaks()[:3].tolist() == [0, 8, 0]
    assert curve.means()[:3].tolist() == [0, 4, 0]


def test_value_that_is_replaced_at_the_same_moment_does_not_count():
    curve = Curve(until=7200)
    curve.set(3600, 9)
    curve.set(3600, 2)
    assert (curve.peak(), curve.hours()) == (2, 2)
