"""Reads a question about capacity from a command line or a query. A bad one raises `BadValue`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import ValidationError

from dunnage.engine.planners.capacity import Question
from dunnage.engine.planners.capacity.fit import NEWCOMER
from dunnage.files.amounts import AmountReader
from dunnage.files.errors import BadValue
from dunnage.files.tables import cells
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Workload

_MOST_ITEMS = 100


class Words(NamedTuple):
    fit: str | None = None
    selector: Sequence[str] = ()
    trait: Sequence[str] = ()
    toleration: Sequence[str] = ()
    project: str | None = None
    protected: bool = False
    lose: Sequence[str] = ()
    lose_each: str | None = None


def read_question(words: Words, spelt: Callable[[str], str]) -> tuple[Question, list[str]]:
    """Returns the question and any warnings. `spelt` gives the caller's name for a field of `Words`."""
    given = [name for name, value in words._asdict().items() if value or value == ""]
    asked = [name for name in given if name in ("fit", "lose", "lose_each")]
    if len(asked) > 1:
        raise BadValue(f"give either {spelt(asked[0])} or {spelt(asked[1])}")
    if words.fit is None:
        if others := [name for name in given if name not in asked]:
            raise BadValue(f"{spelt(others[0])} goes with {spelt('fit')}")
        return Question(None, tuple(_pairs(spelt("lose"), words.lose, "rack=b")), words.lose_each), []
    amounts = _once_each(spelt("fit"), words.fit.split(","), "cpu=16,memory=64Gi")
    terms = _once_each(
        spelt("selector"), [term for text in words.selector for term in text.split(",")], "zone=a"
    )
    traits, reader = [trait for text in words.trait for trait in cells.items(text)], AmountReader()
    try:
        requests = reader.read(amounts)
    except BadValue as fault:
        raise BadValue(f"{spelt('fit')}: {fault.cause}") from None
    if not any(requests.values()):
        raise BadValue(f"{spelt('fit')}: ask for more than 0 of something")
    tolerations = [toleration for text in words.toleration for toleration in cells.tolerations(text)]
    fields = {
        "name": NEWCOMER,
        "requests": requests.written(),
        "project": words.project,
        "protected": words.protected,
        "selector": {key: values.split("|") for key, values in terms.items()},
        "traits": [trait for trait in traits if not trait.startswith("!")],
        "forbiddenTraits": [trait[1:] for trait in traits if trait.startswith("!")],
        "tolerations": tolerations,
    }
    if max(len(traits), len(tolerations)) > _MOST_ITEMS:
        raise BadValue(f"give no more than {_MOST_ITEMS} traits, and as many tolerations")
    try:
        return Question(convert(fields, Workload)), [cause for *_, cause in reader.warnings]
    except ValidationError as error:
        raise BadValue(f"{spelt('fit')}: {error}") from None


def _pairs(option: str, items: Sequence[str], example: str) -> list[tuple[str, str]]:
    if len(items) > _MOST_ITEMS:
        raise BadValue(f"{option}: give no more than {_MOST_ITEMS}")
    pairs = []
    for item in items:
        key, equals, value = item.partition("=")
        if not (key.strip() and equals):
            raise BadValue(f"{option}: {item!r:.60} is not KEY=VALUE; write it like {example}")
        pairs.append((key.strip(), value.strip()))
    return pairs


def _once_each(option: str, items: Sequence[str], example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in _pairs(option, items, example):
        if found.setdefault(key, value) != value:
            raise BadValue(f"{option}: {key!r:.60} is given twice")
    return found
