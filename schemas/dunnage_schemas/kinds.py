"""The kinds of named object that platforms report, such as nodes and pools.

To add a kind:

1. Write its report in `model.py`, with the fields `name`, `uid` and `version`.
2. Add it to `KINDS` below.
3. Give it a typed field in `facts.Changes`, named as its table, and one in `FleetFile`, named as its plural.
4. Run `make schemas`.

Its events and facts, its rule in the ledger, `apply`, `get`, `export` and its route all follow from that.
"""

from dataclasses import dataclass

from dunnage_schemas.base import Schema
from dunnage_schemas.claims import Volume
from dunnage_schemas.model import Budget, CapacityReservation, Node, Pool, Quota, Workload


@dataclass(frozen=True)
class ObjectKind:
    # It starts the type of each event, as in `pool.observed`, and is the field by which a fact names one.
    name: str
    # This is the section of a fleet file, the argument of `get` and the route under `/v1`.
    plural: str
    report: type[Schema]
    # The table that stores its records. It differs from the plural only if another table has that name.
    table: str


NODES = ObjectKind("node", "nodes", Node, table="nodes")
WORKLOADS = ObjectKind("workload", "workloads", Workload, table="workloads")
POOLS = ObjectKind("pool", "pools", Pool, table="pools")
VOLUMES = ObjectKind("volume", "volumes", Volume, table="volumes")
QUOTAS = ObjectKind("quota", "quotas", Quota, table="quotas")
BUDGETS = ObjectKind("budget", "budgets", Budget, table="budgets")
RESERVATIONS = ObjectKind("reservation", "reservations", CapacityReservation, table="capacity_reservations")

KINDS = (NODES, WORKLOADS, POOLS, VOLUMES, QUOTAS, BUDGETS, RESERVATIONS)
