"""What workers ask of the ledger, and its answer."""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta

from dunnage_schemas.base import Schema
from dunnage_schemas.maintenance import Stage
from dunnage_schemas.model import Mark, Workload
from dunnage_schemas.quantities import Duration, Resources
from dunnage_schemas.records import Drain, Drainer, Explanation, Party


class _Tagged(Schema, frozen=True, kw_only=True, tag_field="kind"):
    pass


class Place(_Tagged, frozen=True, kw_only=True, tag="place"):
    workload: str
    arrival: int
    node: str
    explanation: Explanation


class Park(_Tagged, frozen=True, kw_only=True, tag="park"):
    """Record that a workload fits nowhere."""

    workload: str
    arrival: int
    explanation: Explanation


class Grant(_Tagged, frozen=True, kw_only=True, tag="grant"):
    workload: str
    reserved: Resources


class PlanMove(_Tagged, frozen=True, kw_only=True, tag="move"):
    workload: str
    source: str
    to: str
    cause: str
    reason: str
    makes_room_for: str | None = None
    # The rest of its affinity group. Room is reserved on `to` for those that are not there, and they follow.
    companions: tuple[str, ...] = ()
    explanation: Explanation | None = None


class AtomicPlan(_Tagged, frozen=True, kw_only=True, tag="atomic"):
    """Actions that are accepted all together or not at all."""

    actions: Annotated[tuple[Place | PlanMove, ...], Meta(min_length=1)]
    reason: str


class Spot(Schema, frozen=True, kw_only=True):
    """The node on which a waiting workload is to get room."""

    workload: str
    arrival: int
    node: str


class Victims(Schema, frozen=True, kw_only=True):
    """One workload, or the members of a gang that go together, and the resources that they are needed for."""

    workloads: Annotated[tuple[str, ...], Meta(min_length=1)]
    short_of: tuple[str, ...] = ()


class FreeRoom(_Tagged, frozen=True, kw_only=True, tag="free"):
    """Reserve room that is not free yet for a workload or a gang, and have it freed."""

    spots: Annotated[tuple[Spot, ...], Meta(min_length=1)]
    # With `queue`, nothing is disturbed, and the room comes as the nodes' workloads end by themselves.
    cause: Literal["eviction", "move", "queue"]
    reason: str
    victims: tuple[Victims, ...] = ()
    # The workloads that are to move aside.
    movers: tuple[str, ...] = ()
    # The waiting workloads that lose the room which was being freed for them.
    displaced: tuple[str, ...] = ()
    # When the room will be free, if the workloads' runtimes tell.
    expected_at: datetime | None = None


class Disband(_Tagged, frozen=True, kw_only=True, tag="disband"):
    """Evict the members of a gang that cannot do without this one, whose placements keep failing."""

    workload: str


class StartMove(_Tagged, frozen=True, kw_only=True, tag="start-move"):
    id: str


class SetRatios(_Tagged, frozen=True, kw_only=True, tag="overcommit"):
    """Set these ratios, and restore any other that Dunnage set before."""

    node: str
    ratios: dict[str, float]


class SetMarks(_Tagged, frozen=True, kw_only=True, tag="mark"):
    node: str
    marks: dict[str, Mark]


class Close(_Tagged, frozen=True, kw_only=True, tag="close"):
    node: str
    drain: Drain


class Reopen(_Tagged, frozen=True, kw_only=True, tag="reopen"):
    node: str
    by: Drainer
    reason: str


class AdvanceTurn(_Tagged, frozen=True, kw_only=True, tag="turn"):
    """Take a node to another stage of the maintenance, if it is still at the stage `was`."""

    node: str
    was: Stage
    stage: Stage
    reason: str | None = None


class Resize(_Tagged, frozen=True, kw_only=True, tag="resize"):
    """Add nodes to a pool, remove empty ones, or give up its oldest launches, if its size is still `size`."""

    pool: str
    size: int
    reason: str
    add: int = 0
    remove: tuple[str, ...] = ()
    abandon: int = 0
    # Machines that never joined, to be given up too.
    machines: tuple[str, ...] = ()
    # The dearer nodes whose workloads the one node that is added is to take.
    replaces: tuple[str, ...] = ()


class Reserve(_Tagged, frozen=True, kw_only=True, tag="reserve"):
    """Reserve room for waiting workloads on one node that a pool has on its way."""

    party: Party
    workloads: tuple[str, ...]
    # Room on present nodes for other members of their gang, which is kept until that node has come.
    spots: tuple[Spot, ...] = ()


Action = (
    Place
    | Park
    | Grant
    | PlanMove
    | AtomicPlan
    | FreeRoom
    | Disband
    | StartMove
    | SetRatios
    | SetMarks
    | Close
    | Reopen
    | AdvanceTurn
    | Resize
    | Reserve
)


class Note(Schema, frozen=True, kw_only=True):
    """Something that a worker reports while it holds: an obstacle, or what `observe` mode would do."""

    worker: str
    # The kind and name of what it is about, such as `node` and `n1`.
    about: str
    name: str
    text: str
    proposed: Action | None = None


class SetNote(_Tagged, frozen=True, kw_only=True, tag="note"):
    """Raise a note, or with none clear it."""

    key: str
    note: Note | None = None


class Claim(Schema, frozen=True, kw_only=True):
    """A workload that another scheduler is about to place."""

    workload: Workload
    # These count as members of its group, even if they were reported without one.
    group_members: tuple[str, ...] = ()
    # The node that it leaves without being stopped.
    source: str | None = None
    # It restarts after a failure, and so may use failover room.
    urgent: bool = False


class TakeHold(_Tagged, frozen=True, kw_only=True, tag="hold"):
    claim: Claim
    node: str
    duration: Duration
    explanation: Explanation


class Advise(_Tagged, frozen=True, kw_only=True, tag="advise"):
    """Log an answer that holds nothing and, with `release`, give up the workload's hold."""

    explanation: Explanation
    release: bool = False
    proposed: bool = False


Proposal = Action | SetNote | TakeHold | Advise
# A proposal or, so that the ledger can refuse one that it cannot read, its JSON.
P = TypeVar("P")


class Request(Schema, Generic[P], frozen=True, kw_only=True):
    """Proposals to judge in order, once the inbox is judged up to the sequence `through`.

    The answer also tells what was refused among the inbox sequences `since` to `through`.
    """

    proposals: tuple[P, ...] = ()
    since: int = 0
    through: int = 0


class Verdict(Schema, frozen=True, kw_only=True):
    """The answer to a request. It is sent once `revision`, which it was judged at, is logged."""

    revision: int
    # Reasons by place in the request's proposals, and by inbox sequence.
    refused: dict[int, str] = {}
    refused_events: dict[int, str] = {}
