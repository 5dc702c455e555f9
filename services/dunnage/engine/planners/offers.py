"""Ranks the nodes that another scheduler offers for a workload, which that scheduler then places itself."""

import dataclasses
from collections.abc import Collection, Mapping
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.matching import meets
from dunnage.engine.model.shape import Shape
from dunnage.engine.rules import rearranging
from dunnage.engine.rules.admission import admit
from dunnage.engine.rules.holds import applicant_for, is_newcomer, simulate_claim, why_refused
from dunnage.engine.scoring.explain import explained, ranked_at
from dunnage.engine.scoring.node_rows import EVERY_ROW
from dunnage.engine.scoring.pipeline import Pipeline
from dunnage.engine.scoring.ranking import Ranking
from dunnage.engine.scoring.steps.filters import every
from dunnage.engine.state import State
from dunnage.engine.usage.accounts import Accounts
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.model import Group
from dunnage_schemas.proposals import Advise, Claim, TakeHold
from dunnage_schemas.quantities import Duration
from dunnage_schemas.records import Explanation, Ranked


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    claim: Claim
    # What the other scheduler is about to do, such as `a resize`.
    purpose: str
    # Its own weight for each node that it offers, in its order.
    weights: Mapping[str, float]
    # Those of them whose room only the other scheduler can judge. They pass by their names and the fences.
    unmeasured: frozenset[str] = frozenset()
    # What the request leaves in doubt, to be said in its explanation.
    doubt: str | None = None
    # Whether the answer must stay among those nodes, also where the pipeline ranks them all.
    limited: bool = True
    # The most nodes to answer with, or 0 for all.
    most: int = 0
    # This many of the best nodes are shuffled, in an order that `seed` decides.
    shuffled: int = 0
    seed: str = ""
    # Where the workload is charged already. That node comes first if it fits, and needs no hold.
    charged_on: str | None = None
    # Where failover room is kept for it. The first of these nodes that fits comes next.
    standbys: tuple[str, ...] = ()
    # The workload stays where it is and takes no more room, so only its node affinity is checked.
    in_place: bool = False
    # Judge room as if the nodes were empty.
    assume_empty: bool = False
    # For how long to hold the first node, if at all, and whether to log an answer that holds nothing.
    hold_for: Duration | None = None
    logged: bool = True
    # Another form that the workload can take. Nodes that fit only this one come after the others.
    fallback: Claim | None = None


class Answer(NamedTuple):
    # Best first.
    nodes: list[str]
    # What the ledger must accept before the answer may be given.
    proposal: TakeHold | Advise | None


def answer(state: State, offer: Offer, now: datetime, *, acting: bool = True) -> Answer:
    """Unless `acting`, only fenced nodes are taken from the offer, and our own choice is only logged."""
    if offer.fallback:
        return _answer_with_fallback(state, offer, offer.fallback, now, acting)
    given = _answer_as_things_are(state, offer, now, acting)
    if acting and not given.nodes and (way := _way_for(state, offer, now)):
        with state.speculation():
            way.shifts.simulate(state)
            only = dataclasses.replace(offer, weights={way.node: offer.weights[way.node]}, limited=True)
            cleared = _answer_as_things_are(state, only, now, acting)
        # Room is rearranged only by the ledger, when it takes the hold.
        if isinstance(cleared.proposal, TakeHold):
            return cleared
    return given


def _way_for(state: State, offer: Offer, now: datetime) -> rearranging.Way | None:
    if not (offer.hold_for and rearranging.may_help(state) and is_newcomer(state, offer.claim.workload.name)):
        return None
    applicant = applicant_for(state, offer.claim, now)
    with simulate_claim(state, offer.claim, now):
        return rearranging.way_for(
            state, applicant, state.columns.named(offer.weights.keys() - offer.unmeasured)
        )


def _answer_as_things_are(state: State, offer: Offer, now: datetime, acting: bool) -> Answer:
    pipeline = state.pipeline_named(offer.claim.workload.pipeline)
    assume_empty = offer.assume_empty or pipeline.spec.assume_empty
    refusal = None if offer.in_place else why_refused(state, offer.claim, now)
    applicant = applicant_for(state, offer.claim, now)
    with simulate_claim(state, offer.claim, now) as shape:
        fenced = _fenced(pipeline, shape, offer.weights)
        order, explanation = _ranked(pipeline, offer, shape._replace(alone=assume_empty), fenced)

        def search(narrowed: Shape) -> str | None:
            """Admission narrows the shape until a protected workload could restart from the first node."""
            nonlocal order, explanation
            if narrowed.uncovered:
                order, explanation = _ranked(pipeline, offer, narrowed, fenced)
            return order[0] if order and order[0] in state.nodes else None

        if applicant.workload.protected and not (refusal or assume_empty or offer.in_place):
            refusal = admit(state, applicant, search).refusal
    if refusal:
        order, reason = [], f"for {offer.purpose}, {refusal}"
        explanation = replace(explanation, reason=reason, winner=None, runner_up=None)
    if not acting:
        reason = f"the scheduler only observes, and would have answered: {explanation.reason}"
        # A workload that stays in place is not fenced out of its own node.
        if fenced := fenced.difference(order):
            reason += f"; it did remove {len(fenced)} fenced nodes from the offer"
        advice = Advise(explanation=replace(explanation, reason=reason), proposed=True)
        allowed = [name for name in offer.weights if name not in fenced]
        return Answer(allowed, advice if offer.logged else None)
    duration = None if assume_empty or offer.in_place else offer.hold_for
    measured = bool(order) and order[0] in state.nodes and order[0] not in offer.unmeasured
    if duration and measured and order[0] != offer.charged_on:
        hold = TakeHold(claim=offer.claim, node=order[0], duration=duration, explanation=explanation)
        return Answer(order, hold)
    advice = Advise(explanation=explanation, release=bool(duration))
    return Answer(order, advice if offer.logged or advice.release else None)


def _fenced(pipeline: Pipeline, shape: Shape, offered: Collection[str]) -> set[str]:
    """The offered nodes that a fence refuses, or that a fence cannot judge for lack of data."""
    if not pipeline.fences:
        return set()
    nodes = pipeline.nodes
    nodes.refresh()
    readable = nodes.where("sound", lambda node: not node.fault, EVERY_ROW)
    fences = every(step.passes(nodes, shape, EVERY_ROW) for step in pipeline.fences)
    passed = readable if fences is None else readable & fences

    def is_open(name: str) -> bool:
        if name in nodes.row_of:
            return bool(passed[nodes.row_of[name]])
        return all(step.trusts(name) for step in pipeline.fences)

    return {name for name in offered if not is_open(name)}


def _ranked(
    pipeline: Pipeline, offer: Offer, shape: Shape, fenced: set[str]
) -> tuple[list[str], Explanation]:
    nodes = pipeline.nodes
    nodes.refresh()
    gathered = pipeline.spec.all_nodes and not offer.in_place
    weights = dict.fromkeys([*offer.weights, *sorted(nodes.row_of)], 0.0) if gathered else offer.weights
    among = nodes.named(offer.weights if offer.limited else weights) & ~nodes.named(offer.unmeasured)
    rivals = nodes.present if gathered and offer.limited else None
    ranking = pipeline.rank(shape, among, in_place=offer.in_place, rivals=rivals)
    fitting = _in_order(pipeline, ranking, weights)
    unranked = [name for name in weights if name not in nodes.row_of or name in offer.unmeasured]
    trusted = [name for name in unranked if _trusted(pipeline, shape, name, offer.in_place, fenced)]
    why = f"{fitting[0]} scored highest" if fitting else ""
    if offer.charged_on and offer.charged_on in fitting:
        fitting.sort(key=lambda name: name != offer.charged_on)
        why = f"it has its room on {offer.charged_on} already"
    elif standby := next((name for name in offer.standbys if name in fitting), None):
        fitting.sort(key=lambda name: name != standby)
        why = f"failover room is kept for it on {standby}"
    elif (best := min(offer.shuffled, offer.most or len(fitting), len(fitting))) > 1:
        lots = {name: sha256(f"{offer.seed}/{name}".encode()).digest() for name in fitting[:best]}
        fitting[:best] = sorted(lots, key=lots.__getitem__)
        why = f"{fitting[0]} was drawn from the best {best}"
    order = [*fitting, *sorted(trusted, key=lambda name: -offer.weights[name])][: offer.most or None]

    explanation = explained(pipeline, offer.claim.workload.name, shape, ranking)
    reason = f"{len(fitting)} of {explanation.nodes} nodes fit, and {why}" if fitting else explanation.reason
    if not explanation.nodes:
        reason = f"no {'measured' if offer.unmeasured else 'known'} node was offered"
    kind = "unmeasured" if offer.unmeasured else "unknown"
    if trusted:
        reason += f"; {len(trusted)} {kind} nodes come last"
    if len(trusted) < len(unranked):
        reason += f"; {len(unranked) - len(trusted)} {kind} nodes are left out"
    if offer.doubt:
        reason += f"; {offer.doubt}"
    places = [ranking.place_of(nodes.row_of[name]) for name in fitting[:2]]
    top: list[Ranked | None] = [ranked_at(pipeline, ranking, place) for place in places]
    winner, runner_up, *_ = *top, None, None
    reason = f"for {offer.purpose}, {reason}"
    return order, replace(explanation, reason=reason, winner=winner, runner_up=runner_up)


def _answer_with_fallback(state: State, offer: Offer, fallback: Claim, now: datetime, acting: bool) -> Answer:
    """Rank both forms of the workload. The one with the best node leads, and only it is held or logged."""
    forms = [dataclasses.replace(offer, claim=claim, fallback=None) for claim in (offer.claim, fallback)]
    answers = [answer(state, form, now) for form in forms]
    known = [[name for name in given.nodes if name in state.nodes] for given in answers]
    lead = 1 if known[1] and (not known[0] or known[1][0] == offer.charged_on) else 0
    if not acting:
        return answer(state, forms[lead], now, acting=False)
    order = dict.fromkeys([*known[lead], *known[1 - lead], *answers[0].nodes])
    return Answer(list(order)[: offer.most or None], answers[lead].proposal)


def _in_order(pipeline: Pipeline, ranking: Ranking, weights: Mapping[str, float]) -> list[str]:
    """The nodes that passed, best first. This adds the incoming weights to the ranking.

    They count as their tanh, which cannot tell 50 from 60, so the weights themselves break ties. That also
    keeps their order where the pipeline has no weighers.
    """
    names = [pipeline.nodes.name(row) for row in ranking.rows.tolist()]
    weighing = any(step.multiplier for step in pipeline.spec.weighers)
    if weighing:
        incoming = ranking.parts["incoming"] = np.tanh([weights[name] for name in names])
        ranking.totals = (ranking.totals + incoming).round(9)
    totals = dict(zip(names, ranking.totals.tolist(), strict=True))
    order = sorted(names) if weighing else [name for name in weights if name in totals]
    return sorted(order, key=lambda name: (-totals[name], -weights[name]))


def _trusted(pipeline: Pipeline, shape: Shape, node_name: str, in_place: bool, fenced: set[str]) -> bool:
    """Whether a node that is not ranked, since it is unknown or unmeasured, may be offered back."""
    for rule in shape.node_affinity:
        by_name = ([test for test in term if test.key == NAME_KEY] for term in rule.any_of)
        if not (rule.weight or any(meets(term, {NAME_KEY: node_name}) for term in by_name)):
            return False
    others = (step for step in pipeline.filters if step not in pipeline.fences)
    trusted = node_name not in fenced and all(step.trusts(node_name) for step in others)
    return in_place or (trusted and _suits_group(pipeline.nodes.accounts, shape.group, node_name))


def _suits_group(accounts: Accounts, group: Group | None, node_name: str) -> bool:
    """Workloads are counted on a node whether or not that has been reported."""
    if group and group.policy == "affinity":
        taken = accounts.group_nodes.of(group.name)
        return not taken or node_name in taken
    if group and group.policy == "anti-affinity":
        return accounts.of(node_name).member_count(group.name) < group.max_per_node
    return True
