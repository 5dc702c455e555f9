"""Reads maps of quantities, and warns of amounts that are valid but surely not meant."""

import re
from typing import Literal, NamedTuple

from dunnage.files.errors import BadValue
from dunnage.files.scalars import NUMBER, read_string, unexpected
from dunnage_schemas.quantities import Resources, counts_bytes, parse_amount

# No workload runs in less, and most sizes counted in MiB or GiB are below it. Larger amounts get no warning,
# since Kubernetes itself writes 0.1Gi as 107374182400m.
_FEWEST_LIKELY_BYTES = 4 * 2**20
# With an `i` or a `B`, a unit of bytes can mean only one thing, whatever its case.
_BYTE_UNIT = re.compile(r"(?<=[\d.\s])([kmgtpe])(?:(i)b?|b)\Z", re.IGNORECASE)


class AmountWarning(NamedTuple):
    kind: Literal["thousandths", "bytes"]
    cause: str


def amount_warning(resource: str, text: str, amount: int) -> AmountWarning | None:
    """Returns a warning if `text`, which stands for `amount`, probably has a wrong or missing unit."""
    if not (0 < amount < _FEWEST_LIKELY_BYTES and counts_bytes(resource)):
        return None
    if text.endswith("m"):
        cause = f"{resource}: {text} is in thousandths of a byte; did you mean {text[:-1].strip()}Mi?"
        return AmountWarning("thousandths", cause)
    if NUMBER.fullmatch(text):
        cause = f"{resource}: {text} has no unit, so it is bytes; did you mean {text}Mi or {text}Gi?"
        return AmountWarning("bytes", cause)
    return None


def _usual_case(text: str) -> str:
    return _BYTE_UNIT.sub(lambda unit: unit[1].upper() + ("i" if unit[2] else ""), text)


class AmountReader:
    """Reads the quantities of one file. Equal maps share one `Resources`."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Resources] = {}
        self._warned: set[str] = set()
        # The map, resource and cause of the first warning of each kind. Whoever reports one takes it out.
        self.warnings: list[tuple[object, str, str]] = []

    def read(self, value: object) -> Resources:
        if not isinstance(value, dict):
            raise unexpected("a map of resources to quantities, such as {cpu: 2, memory: 4Gi}", value)
        # With str(), JSON's `true` is not taken for a 1 that came before it.
        shape = (*value, *map(str, value.values()))
        resources = self._known.get(shape)
        if resources is None:
            resources = self._known[shape] = Resources({name: self._amount(value, name) for name in value})
        return resources

    def _amount(self, entries: dict[str, object], resource: str) -> int:
        if not resource:
            raise BadValue("a resource needs a name", resource)
        try:
            text = read_string(entries[resource], "a quantity").strip()
            amount = parse_amount(resource, _usual_case(text) if counts_bytes(resource) else text)
        except BadValue as fault:
            raise BadValue(f"{resource:.60}: {fault.cause}", resource) from None
        except ValueError as error:
            raise BadValue(str(error), resource) from None
        if (warning := amount_warning(resource, text, amount)) and warning.kind not in self._warned:
            self._warned.add(warning.kind)
            self.warnings.append((entries, resource, warning.cause))
        return amount
