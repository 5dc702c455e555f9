from dunnage.runtime.base.backoff import Backoff


def test_pauses_double_up_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(1, 5)
    assert [backoff.next_pause() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next_pause() == 1


def test_the_first_pauses_can_be_equal():
    backoff = Backoff(1, 5, doubles_after=3)
    assert [backoff.next_pause() for _ in range(5)] == [1, 1, 1, 2, 4]


def test_a_cause_is_new_when_it_changes_and_after_a_reset():
    backoff = Backoff(1, 5)
    assert [backoff.is_new(cause) for cause in ("away", "away", "full")] == [True, False, True]
    backoff.reset()
    assert backoff.is_new("full")
