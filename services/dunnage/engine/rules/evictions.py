"""Who may be evicted for whom, and the fact that orders it.

A guarantee comes before priority, and priority before a fair share. That is one order for everybody, so that
no victim can win its room back from the workload that took it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.model.amounts import total_charge
from dunnage.engine.rules import Facts, Refused, gangs, quotas
from dunnage.engine.rules.placements import fits_somewhere
from dunnage.engine.rules.quotas import Standing
from dunnage.engine.state import State
from dunnage.engine.usage.tenancy import may_be_evicted
from dunnage_schemas.facts import Changes, EvictionCancelled, WorkloadEvicted, WorkloadUpdated
from dunnage_schemas.model import CRITICAL, Quota, Workload
from dunnage_schemas.proposals import Disband
from dunnage_schemas.quantities import NOTHING
from dunnage_schemas.records import Eviction, Explanation, WorkloadRecord

# A gang is disbanded once a member's placement has failed so often in a row, and then rests for a while.
_FAILURES, _REST = 6, timedelta(minutes=10)
# The reason of an eviction that an operator asks for starts with these words.
OPERATOR_DRAINS = "an operator drains"


class Claimant(NamedTuple):
    """A waiting workload or gang, as far as that decides what it may take."""

    priority: int
    standing: Standing


def claimant_of(state: State, takers: Sequence[Workload]) -> Claimant:
    return Claimant(min(taker.priority for taker in takers), quotas.standing_of(state, takers))


def why_forbidden(state: State) -> str | None:
    """Why nothing is evicted in this fleet now, if so."""
    if state.policy.preemption is False:
        return "the policy forbids preemption"
    return "the fleet is paused" if state.status.paused else None


def may_take(
    state: State,
    claimant: Claimant,
    victims: Sequence[Workload],
    short_of: Collection[str],
    taken: Iterable[Workload] = (),
) -> bool:
    """Whether a claimant may have the room of some workloads of one project, which go together.

    `taken` are earlier victims that still count in the state.
    """
    highest, ours = max(victim.priority for victim in victims), claimant.standing
    outranked = highest < claimant.priority
    if not state.quotas or max(highest, claimant.priority) >= CRITICAL:
        return outranked
    quota = quotas.quota_of(state, victims[0])
    if quota is None:
        return outranked or (ours.is_guaranteed and highest == claimant.priority)
    freed = total_charge(victims)
    if quota is ours.quota:
        return outranked and not _would_be_guaranteed_beside(ours, quota, freed)
    before = _used_without(state, quota, taken)
    at_stake = _guarantees_at_stake(quota, freed, short_of)
    if _is_shielded(state, ours, quota, before, at_stake, short_of):
        return False
    if ours.is_guaranteed:
        return True
    if not _keeps_guarantee(quota, before - freed, at_stake, short_of):
        return False
    return outranked or (highest == claimant.priority and _is_fairer(state, ours, quota, before, freed))


def _would_be_guaranteed_beside(ours: Standing, quota: Quota, freed: Counter[str]) -> bool:
    """Victims of a borrowing taker's own tenant would then reclaim other room, and start a circle."""
    owed = freed.keys() & quota.guaranteed.keys()
    return bool(owed) and not ours.is_guaranteed and ours.borrowing.isdisjoint(owed)


def _is_shielded(
    state: State,
    ours: Standing,
    quota: Quota,
    used: Counter[str],
    at_stake: Sequence[str],
    short_of: Collection[str],
) -> bool:
    """Whether another tenant's guarantee covers what a claimant would take from it.

    What it borrows of one resource does not cost a tenant its devices, or what the claimant is not owed.
    """
    within = [name for name in at_stake if used[name] <= quota.guaranteed[name]]
    if at_stake and len(within) == len(at_stake):
        return True
    owed = ours.quota.guaranteed if ours.quota else NOTHING
    contested = (name for name in within if name in short_of)
    return any(name in state.columns.device_resources or name not in owed for name in contested)


def _keeps_guarantee(
    quota: Quota, left: Counter[str], at_stake: Sequence[str], short_of: Collection[str]
) -> bool:
    """If a guarantee that is contested fell short, its tenant would reclaim the room at once."""
    kept = [left[name] >= quota.guaranteed[name] for name in at_stake]
    return all(kept) if set(at_stake) <= set(short_of) else any(kept)


def _is_fairer(state: State, ours: Standing, quota: Quota, used: Counter[str], freed: Counter[str]) -> bool:
    """Whether the victims' tenant has the larger share, and would still have as large a one as ours."""
    if ours.quota is None:
        return False
    left = quotas.share_of(state, quota, used - freed)
    return ours.share <= left and ours.share < quotas.share_of(state, quota, used)


def undercuts(
    state: State, claimant: Claimant, victims: Sequence[Workload], taken: Iterable[Workload]
) -> bool:
    """Whether victims, being larger than what their tenant borrows, would leave it below its guarantee."""
    quota = quotas.quota_of(state, victims[0]) if state.quotas else None
    if quota is None or quota is claimant.standing.quota:
        return False
    before = _used_without(state, quota, taken)
    freed = total_charge(victims)
    return any(before[name] - freed[name] < owed < before[name] for name, owed in quota.guaranteed.items())


def _used_without(state: State, quota: Quota, taken: Iterable[Workload]) -> Counter[str]:
    own = total_charge(each for each in taken if each.project in quota.projects)
    return Counter(quotas.used(state, quota, staying=True)) - own


def _guarantees_at_stake(quota: Quota, freed: Collection[str], short_of: Collection[str]) -> list[str]:
    """The guaranteed resources that victims hold, or just those of them that their room is needed for."""
    named = [name for name in freed if name in quota.guaranteed]
    return [name for name in named if name in short_of] or named


def why_not_whole(state: State, victims: Sequence[WorkloadRecord]) -> str | None:
    """Why some workloads are neither a lone one, a gang's spare member, nor all that is left of a gang."""
    first = victims[0]
    if len(victims) == 1 and (not first.gang or gangs.count_started(state, first) > first.gang.min):
        return None
    if {victim.name for victim in victims} == {member.name for member in gangs.started(state, first)}:
        return None
    return f"the gang of {first.name} would be left with too few members"


def chosen_by_operator(state: State, names: Iterable[str], nodes: Collection[str]) -> list[str]:
    """Return those of an operator's victims that are not ending yet. Raises `Refused` if any must stay."""
    victims: dict[str, WorkloadRecord] = {}
    for name in names:
        if (victim := state.workloads.get(name)) is None or victim.node not in nodes:
            raise Refused(f"{name} is not on a node that is to be drained")
        if not victim.ending:
            if obstacle := why_forbidden(state) or _why_kept_from_operator(victim):
                raise Refused(f"{name} cannot be evicted: {obstacle}")
            victims[name] = victim
    for victim in victims.values():
        left = (
            [member for member in gangs.started(state, victim) if member.name not in victims]
            if victim.gang
            else []
        )
        if victim.gang and 0 < len(left) < victim.gang.min:
            raise Refused(f"the gang of {victim.name} would be left with too few members")
    ending = (state.workloads[name] for name in state.flagged.of("evicted"))
    spent = Counter(budget for victim in (*ending, *victims.values()) for budget in victim.budgets)
    for victim in victims.values():
        for budget in victim.budgets:
            if budget in state.budgets and spent[budget] > state.budgets[budget].allowed:
                raise Refused(f"evicting {victim.name} would break the disruption budget {budget}")
    return list(victims)


def _why_kept_from_operator(workload: WorkloadRecord) -> str | None:
    if workload.daemon or not workload.preemptible:
        return "it belongs to its node" if workload.daemon else "it is not preemptible"
    if workload.move or workload.migrating or workload.detached_for:
        return "it is moving"
    return None if workload.state in ("placed", "running") else "it is only expected there"


def evicted(
    state: State, victim: WorkloadRecord, taker: str | None, reason: str, now: datetime
) -> WorkloadEvicted:
    assert victim.node is not None
    name, revision = victim.name, state.revision + 1
    record = replace(
        victim,
        ending=True,
        eviction=Eviction(taker=taker, reason=reason, revision=revision, at=now),
        overdue=False,
        standby=(),
    )
    words = f"it was evicted from {victim.node}, since {reason}"
    pipeline = state.policy.pipeline
    return WorkloadEvicted(
        workload=name,
        uid=victim.uid,
        node=victim.node,
        taker=taker,
        reason=reason,
        explanation=Explanation(
            workload=name, reason=words, pipeline=pipeline, nodes=0, revision=revision, at=now
        ),
        changes=Changes(workloads={name: record}),
    )


def review(state: State, judged_until: datetime, patience: timedelta) -> Facts:
    """Call off the evictions that the platform has not begun within `patience`, and nobody awaits.

    Otherwise an actuator that comes back would end every victim that was given up on while it was away.
    """
    for name in sorted(state.flagged.of("evicted")):
        victim = state.workloads[name]
        if (eviction := victim.eviction) is None or eviction.begun or judged_until - eviction.at < patience:
            continue
        rooms = map(state.reservations.__getitem__, state.accounts.of(victim.node or "").reservations)
        if (
            not eviction.taker
            or state.reservation("freed", eviction.taker)
            or any(room.freeing for room in rooms)
        ):
            continue
        intact = (each for each in gangs.members(state, victim) if each.node and not _is_going(each))
        if not victim.gang or len(list(intact)) >= victim.gang.min:
            record = replace(victim, ending=False, eviction=None, overdue=True)
            # A workload that is yet to start needs an explanation, whose revision names its placement.
            placed = state.explanations[name] if victim.state == "placed" else None
            explanation = placed and replace(placed, reason="its eviction was called off")
            changes = Changes(workloads={name: record}, explanations={name: explanation})
            yield EvictionCancelled(workload=name, uid=victim.uid, changes=changes)


def _is_going(workload: WorkloadRecord) -> bool:
    return workload.eviction.begun if workload.eviction else workload.ending


def strands_its_gang(state: State, workload: WorkloadRecord) -> bool:
    """Whether the other members hold their room in vain, because this one's placements have failed."""
    if not (workload.failed_on and gangs.lacking(state, workload)) or workload.node or why_forbidden(state):
        return False
    others = gangs.started(state, workload)
    if not others or not all(map(may_be_evicted, others)):
        return False
    is_last = gangs.lacking(state, workload) == 1 and not state.reservations_by_taker.of(workload.name)
    return len(workload.failed_on) >= _FAILURES or (is_last and not fits_somewhere(state, workload))


def disband(state: State, proposal: Disband, now: datetime) -> Facts:
    workload = state.workloads.get(proposal.workload)
    if workload is None or not strands_its_gang(state, workload):
        raise Refused("its gang no longer waits for it in vain")
    for member in gangs.started(state, workload):
        yield evicted(state, member, None, f"{workload.name} of its gang could not be started", now)
    reason = "it could not be started, so the rest of its gang was evicted and it waits for a while"
    record = replace(workload, state="pending", reason=reason, failed_on=(), not_before=now + _REST)
    yield WorkloadUpdated(workload=record.name, changes=Changes(workloads={record.name: record}))
