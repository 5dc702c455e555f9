"""Plans where the workloads of lost nodes restart, and finds those that then fit nowhere.

Every destination passes the pipeline's filters, given the restarts before it. A restart adds nothing to what
its project has, so no quota holds it back. Nothing is evicted or moved aside for it, and no node is bought.
Protected workloads take their standby nodes first, and any restart may use the failover room that is left.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dunnage.engine.planners.restarts.displaced import Bond, Loss, Restart, bonds_of
from dunnage.engine.planners.restarts.greedy import fill
from dunnage.engine.planners.restarts.search import Search, weigh
from dunnage.engine.planners.restarts.survey import Survey
from dunnage.engine.planners.restarts.trial import Layout, Trial
from dunnage.engine.scoring.explain import explained
from dunnage.engine.state import State

# A search has this many steps divided by the number of nodes, which make a step slower and the domains many.
_STEPS, _MOST_STEPS = 200_000, 10_000


@dataclass(frozen=True, slots=True)
class Restarts:
    # Protected workloads come first, then higher priorities, then larger ones. The order departs from that
    # only where one workload must wait for another, such as for its affinity or spread.
    destinations: dict[str, str]
    # Each has the reason why it fits nowhere.
    stranded: dict[str, str]


def plan_restarts(state: State, lost: Collection[str]) -> Restarts:
    """The weighers choose the destinations, unless another layout strands fewer."""
    survey = Survey(state)
    loss = Loss(survey, lost, by_hand=False)
    with state.speculation():
        trial = Trial(survey, loss, scored=True)
        bonds = bonds_of(state, loss.restarts)
        fill(trial, loss.restarts, bonds, kept_first=True)
        if len(layout := dict(trial.layout)) < len(loss.restarts):
            trial.scored = False
            found = dict(_lay_out(trial, loss.restarts, bonds))
            weigh(loss.restarts)
            layout = max(layout, found, key=lambda placed: sum(restart.weight for restart in placed))
        trial.repeat((restart, layout[restart]) for restart in loss.restarts if restart in layout)
        if len(trial.layout) < len(layout):
            trial.repeat(layout.items())
        return Restarts(
            {restart.workload.name: trial.name(position) for restart, position in trial.layout.items()},
            _reasons(trial, [restart for restart in loss.restarts if restart not in trial.layout], bonds),
        )


def who_is_stranded(
    survey: Survey, lost: Collection[str], explained: int = 0
) -> tuple[list[str], list[str], dict[str, str]]:
    """The displaced, the stranded, and the reasons for the first of those. It spares the cost of scores.

    `plan_restarts` also tries this layout, so it does no worse, but for the workloads with `no_restart`.
    """
    loss = Loss(survey, lost, by_hand=True)
    if not loss.restarts:
        return [], [], {}
    with survey.state.speculation():
        trial = Trial(survey, loss, scored=False)
        bonds, reasons = bonds_of(survey.state, loss.restarts), {}
        layout = _lay_out(trial, loss.restarts, bonds)
        stranded = [restart for restart in loss.restarts if restart not in layout]
        if stranded and explained:
            trial.repeat(layout.items())
            reasons = _reasons(trial, stranded[:explained], bonds)
    displaced = sorted(restart.workload.name for restart in loss.restarts)
    return displaced, sorted(restart.workload.name for restart in stranded), reasons


def _lay_out(trial: Trial, restarts: Sequence[Restart], bonds: Sequence[Bond]) -> Layout:
    fill(trial, restarts, bonds, kept_first=True)
    if len(trial.layout) == len(restarts):
        return trial.layout
    steps = min(_STEPS // max(len(trial.survey.rows), 1), _MOST_STEPS) + 8 * len(restarts)
    return Search(trial, restarts, bonds, steps).run()


def _reasons(trial: Trial, stranded: Sequence[Restart], bonds: Sequence[Bond]) -> dict[str, str]:
    trial.write_everything()
    pipeline, among = trial.state.pipeline, trial.surviving & trial.survey.nodes.present
    bond_of = {member: bond for bond in bonds if bond.need for member in bond.members}
    by_shape, reasons = {}, {}
    for restart in stranded:
        name, shape = restart.workload.name, restart.shape
        if shape not in by_shape:
            by_shape[shape] = explained(pipeline, name, shape, pipeline.rank(shape, among))
        if by_shape[shape].winner and (bond := bond_of.get(restart)):
            reasons[name] = f"there is no room for {bond.need} members of its {bond.name} together"
        else:
            reasons[name] = by_shape[shape].reason if among.any() else "no other node is left"
    return reasons
