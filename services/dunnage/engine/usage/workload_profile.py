"""What the fleet's workloads are like, learned from a sample of those that have a node.

There is a profile of the users of each kind of device, and one of the workloads that use none. Its figures
are coarse on purpose, since every node is scored again when one of them changes.
"""

from collections.abc import Mapping
from math import log2
from typing import NamedTuple

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.indexes import count
from dunnage.engine.model.shape import Shape, confinement_of
from dunnage.engine.usage.expected_fill import Sizes, plentiful
from dunnage.engine.usage.sample import Sample
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import WorkloadRecord

# Demand is counted in this many parts, and a size of CPU counts if one workload in this many has it.
PARTS = 32
# A profile without devices needs this many workloads. One for a device needs only a single user.
_FEWEST = 32


class Need(NamedTuple):
    """How much of a resource goes with the lead resource."""

    resource: str
    # How much of the lead one unit of it serves.
    serves: float
    # The variance of that, in the lead's units, for each unit of the lead.
    variance: float


class Profile(NamedTuple):
    # Room is measured in `unit`s of the `lead`: one device, or else the CPU of an average workload.
    lead: str
    unit: float
    # The other resources that most of the workloads ask for.
    needs: tuple[Need, ...]
    # The workloads' constraints on nodes, each with the parts of the demand for the lead that it confines.
    constraints: frozenset[tuple[Shape, int]]
    # The common amounts of the lead, which can be expected to fill a gap.
    sizes: Sizes


class Profiles(NamedTuple):
    of_cpu: Profile | None = None
    # In the order of their names.
    of_devices: tuple[Profile, ...] = ()


class _Tally:
    """Exact sums over the sample of one device's users or, with None, of the workloads without any."""

    def __init__(self, device: str | None) -> None:
        self._device, self._lead = device, device or "cpu"
        self._count = 0
        # By resource: how many ask for it, and the sums of amounts, squares and products with the lead.
        self._askers: dict[str, int] = {}
        self._sums: dict[str, int] = {}
        self._squares: dict[str, int] = {}
        self._products: dict[str, int] = {}
        self._constraints: dict[Shape, int] = {}
        self._sizes: dict[int, int] = {}
        # The workloads that have come or gone and are not yet in the sums, by charge and constraint.
        self.changes: dict[tuple[Resources, Shape | None], int] = {}

    def __call__(self, workload: WorkloadRecord, sign: int) -> None:
        count(self.changes, (charge(workload), confinement_of(workload)), sign)

    def _add(self, charged: Resources, constraint: Shape | None, number: int) -> None:
        if not (lead := charged.get(self._lead, 0)):
            return
        self._count += number
        for name, amount in charged.items():
            count(self._askers, name, number * (amount > 0))
            count(self._sums, name, number * amount)
            count(self._squares, name, number * amount * amount)
            count(self._products, name, number * amount * lead)
        if constraint:
            count(self._constraints, constraint, number * lead)
        count(self._sizes, min(lead, WHOLE) if self._device else lead, number)

    def profile(self) -> Profile | None:
        while self.changes:
            kind, number = self.changes.popitem()
            self._add(*kind, number)
        if self._count < (1 if self._device else _FEWEST):
            return None
        total = self._sums[self._lead]
        common = (name for name, askers in self._askers.items() if 2 * askers > self._count)
        parts = ((shape, round(PARTS * amount / total)) for shape, amount in self._constraints.items())
        if self._device:
            sizes = plentiful(self._sizes)
        else:
            sizes = sorted(size for size, number in self._sizes.items() if PARTS * number >= self._count)
        return Profile(
            self._lead,
            WHOLE if self._device else _coarse(total / self._count, 2),
            tuple(self._need(name) for name in sorted(common) if name != self._lead),
            frozenset(part for part in parts if part[1]),
            tuple((size, _coarse(self._sizes[size], 2)) for size in sizes),
        )

    def _need(self, name: str) -> Need:
        lead, own = self._sums[self._lead], self._sums[name]
        # The sum over the workloads of (amount * lead / own - amount of the lead) ** 2, times own ** 2.
        scatter = (
            self._squares[name] * lead**2
            - 2 * self._products[name] * lead * own
            + self._squares[self._lead] * own**2
        )
        return Need(name, _coarse(lead / own, 8), _coarse(scatter / (own**2 * lead), 2))


class WorkloadProfiles:
    """Keeps the profiles. It learns nothing until it is first asked, so only a process that scores pays."""

    def __init__(self, workloads: Mapping[str, WorkloadRecord]) -> None:
        self._workloads = workloads
        self._kinds: dict[str | None, tuple[Sample, _Tally]] | None = None
        self._known: dict[str | None, Profile | None] = {}
        self._profiles = Profiles()

    def enter(self, workload: WorkloadRecord, sign: int) -> None:
        if self._kinds is None or workload.node is None or workload.daemon or workload.ballast:
            return
        for device in workload.devices or (None,):
            if device not in self._kinds:
                tally = _Tally(device)
                self._kinds[device] = Sample(tally), tally
            self._kinds[device][0].enter(workload, sign)

    def current(self) -> Profiles:
        while self._kinds is None or not all(sample.settle() for sample, _ in self._kinds.values()):
            self._kinds, self._known, self._profiles = {}, {}, Profiles()
            for workload in self._workloads.values():
                self.enter(workload, 1)
        for device, (sample, tally) in list(self._kinds.items()):
            if tally.changes and (profile := tally.profile()) != self._known.get(device):
                self._known[device] = profile
                of_devices = (self._known[name] for name in sorted(filter(None, self._known)))
                self._profiles = Profiles(self._known.get(None), tuple(filter(None, of_devices)))
            if not sample:
                del self._kinds[device]
                self._known.pop(device, None)
        return self._profiles


def _coarse(value: float, steps: int) -> float:
    """Round a value to a geometric scale that doubles in so many steps."""
    return value and 2 ** (round(log2(value) * steps) / steps)
