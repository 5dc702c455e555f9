"""The guides' own commands. The one for Kubernetes is followed in tests/kubernetes."""

import pytest

from tests.support.guides import GUIDES, follow


@pytest.mark.parametrize("guide", sorted({page.name for page in GUIDES.iterdir()} - {"kubernetes.md"}))
def test_a_guide_works_word_for_word(guide, tmp_path):
    follow(guide, tmp_path)
