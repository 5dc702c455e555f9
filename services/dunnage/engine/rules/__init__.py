"""The ledger's rules: how observations and proposals become facts.

A rule is a generator of facts. Each fact is applied before the rule resumes, so it reads the state that
its own earlier facts have made, and every prefix of its facts is a valid state. An event may be judged again
after only some of its facts were logged, so the fact that records the event itself comes last.
The entry points are in `judge`. This package may import `state`, `scoring`, `usage` and `model`.
"""

from collections.abc import Iterator

from dunnage_schemas.facts import Fact

Facts = Iterator[Fact]


class Refused(Exception):
    """A proposal no longer holds, or a request cannot be met. Raised before the rule's first fact."""


class Invalid(Exception):
    """An event is wrong whatever the state, and goes to the dead letters."""
