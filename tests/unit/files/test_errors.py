import pytest

from dunnage.files.errors import suggest


@pytest.mark.parametrize("word", ["max_per_node", "MAXPERNODE", "maxPerNod"])
def test_suggestion_sees_through_case_and_separators(word):
    assert suggest(word, ["name", "maxPerNode"]) == "; did you mean 'maxPerNode'?"


def test_nothing_is_suggested_for_a_far_word():
    assert suggest("colour", ["name", "maxPerNode"]) == ""
