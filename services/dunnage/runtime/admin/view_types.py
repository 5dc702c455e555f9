"""The fields of what `views` returns, for the OpenAPI document. An unset field is left out."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from dunnage_schemas.base import Devices
from dunnage_schemas.facts import DeadLetter
from dunnage_schemas.model import Mark, Node, PackState, Pool, Workload
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import Drain, Explanation, Move, Outcome, Rejection

Natural = Annotated[int, Meta(ge=0)]
_Time = Annotated[datetime, Meta(tz=True)]
_WorkloadState = Literal["pending", "unschedulable", "placed", "running", "expected"]


class NodeView(Node, frozen=True, kw_only=True):
    limit: Resources
    reserved: Resources
    migrating: Resources
    over_budget: bool
    workloads: Natural
    watermark: Resources | UnsetType = UNSET
    drain: Drain | UnsetType = UNSET
    machine: str | UnsetType = UNSET
    pack_left: PackState | UnsetType = UNSET
    marks: dict[str, Mark] | UnsetType = UNSET
    overcommit_due: dict[str, float] | UnsetType = UNSET
    rejections: list[Rejection] | UnsetType = UNSET


class WorkloadView(Workload, frozen=True, kw_only=True):
    state: _WorkloadState
    reason: str | UnsetType = UNSET
    held: Resources | UnsetType = UNSET
    move: str | UnsetType = UNSET
    held_until: _Time | UnsetType = UNSET


class PoolView(Pool, frozen=True, kw_only=True):
    size: Natural
    target: Natural
    back_off_until: _Time | UnsetType = UNSET
    unjoined: list[str] | UnsetType = UNSET
    error: str | UnsetType = UNSET


class MoveView(Struct):
    id: str
    workload: str
    source: str = field(name="from")
    to: str
    state: Literal["planned", "running", Outcome, "proposed"]
    reason: str
    cause: str
    proposed: bool
    detail: str | UnsetType = UNSET
    overrun: bool = False


class NoteView(Struct):
    worker: str
    about: str
    name: str
    text: str
    proposed: bool


class ExplanationView(Struct):
    workload: str
    state: Literal[_WorkloadState, "asked"]
    node: str | None
    devices: Devices
    reason: str
    decision: Explanation | None
    now: Explanation | None
    answer: Explanation | None
    moves: list[Move]
    notes: list[NoteView]


class DeadLetterView(DeadLetter, frozen=True, kw_only=True):
    number: Natural
    at: _Time
