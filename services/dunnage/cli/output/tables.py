"""The tables of `dunnage get`, drawn from the same views as its JSON."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from operator import methodcaller

from dunnage.cli.base.terminal import print_table
from dunnage.runtime.admin.views import View
from dunnage.runtime.base.tasks import now
from dunnage_schemas.model import Taint
from dunnage_schemas.quantities import WHOLE, Resources, counts_bytes

Columns = Mapping[str, Callable[[View], object]]
_MOST_NODES = 6


def devices_text(devices: Mapping[str, Sequence[int]]) -> str:
    return " ".join(f"{name}:{','.join(map(str, numbers))}" for name, numbers in devices.items())


def ratios_text(ratios: Mapping[str, float]) -> str:
    return " ".join(f"{name}:{ratio:g}" for name, ratio in ratios.items())


def some_of(names: Sequence[str], most: int) -> str:
    return " ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def slots_text(slots: Mapping[str, int]) -> str:
    """Shows how many slots each node has, for the first few nodes."""
    return some_of([f"{node}:{count}" for node, count in slots.items()], _MOST_NODES)


def amount_text(resource: str, amount: int) -> str:
    """Returns a short form of the amount, which is not always exact."""
    if not counts_bytes(resource):
        return f"{amount / WHOLE:.10g}"
    power = min(4, max(0, (amount.bit_length() - 1) // 10))
    return f"{amount / 1024**power:.4g}{('', 'Ki', 'Mi', 'Gi', 'Ti')[power]}"


def _use(resource: str, node: View) -> str | None:
    if resource not in node["limit"]:
        return None
    return "/".join(amount_text(resource, node[key][resource]) for key in ("reserved", "limit"))


def pairs_text(pairs: Mapping[str, object]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(pairs.items()))


def taint_text(taint: Taint) -> str:
    return f"{taint.key}{f'={taint.value}' if taint.value else ''}:{taint.effect}"


def node_status(node: View) -> str:
    health = "fenced" if node.get("fenced") else "not ready" if not node["ready"] else ""
    closed = "cordoned" if node["cordoned"] else ""
    if drain := node.get("drain"):
        closed = f"{'cordoned' if drain.stays else 'drained'} by {drain.by}"
    words = (
        health or ("" if node.get("fault") else "ready"),
        "faulty" if node.get("fault") else "",
        closed,
        "over budget" if node["overBudget"] else "",
        "freeing room" if "freeing" in node else "",
    )
    return ", ".join(filter(None, words))


def _quota_amounts(key: str, quota: View) -> str:
    """Shows only the resources that the quota names, if it names any, since those are what it rules."""
    named = {*quota["guaranteed"], *quota["max"]}
    amounts = ((name, amount) for name, amount in quota[key].items() if name in named or not named)
    return ", ".join(f"{amount_text(name, amount)} {name}" for name, amount in amounts)


def _back_off(pool: View) -> str | None:
    until: datetime | None = pool.get("backOffUntil")
    left = (until - now()).total_seconds() if until else 0
    return f"{left:.0f}s more" if left > 0 else None


def _fields(*names: str) -> Columns:
    return {name: methodcaller("get", name) for name in names}


def _node_columns(nodes: Sequence[View]) -> Columns:
    offered = {name for node in nodes for name in node["limit"]}
    resources = sorted(offered, key=lambda name: (name not in ("cpu", "memory"), name))
    set_aside = ("of that, free slots", "freeSlots"), ("of that, failover", "failover")
    return {
        **_fields("name"),
        "status": node_status,
        **_fields("workloads"),
        **{f"{resource} reserved": partial(_use, resource) for resource in resources},
        **{title: methodcaller("get", key) for title, key in set_aside if any(key in node for node in nodes)},
        "overcommit": lambda node: ratios_text(node["overcommit"]),
        "pack-left": lambda node: node.get("packLeft"),
        **_fields("pool"),
    }


_COLUMNS: dict[str, Columns] = {
    "workloads": {
        **_fields("name", "state", "node"),
        "requests": lambda workload: Resources.parse(workload["requests"]),
        "reserved": lambda workload: workload.get("reserved") if "step" in workload else None,
        "devices": lambda workload: devices_text(workload["devices"]),
        **_fields("move", "reason"),
    },
    "moves": {
        "id": lambda move: None if move["proposed"] else move["id"],
        **_fields("workload", "from", "to"),
        "method": lambda move: move.get("method"),
        "state": lambda move: move["state"] + (", overrun" if move.get("overrun") else ""),
        **_fields("reason", "detail"),
    },
    "pools": {
        **_fields("name", "shape"),
        "gpu type": lambda pool: pool.get("gpuType"),
        **_fields("size", "target", "min", "max", "cost"),
        "template": lambda pool: Resources.parse(
            pool["template"]["capacity"] | pool["template"].get("devices", {})
        ),
        "back-off": _back_off,
        **_fields("error"),
    },
    "quotas": {
        **_fields("name"),
        "projects": lambda quota: " ".join(quota["projects"]),
        "weight": lambda quota: f"{quota['weight']:g}",
        **{key: partial(_quota_amounts, key) for key in ("guaranteed", "max", "used", "borrowed", "waiting")},
    },
    "reservations": {
        **_fields("name", "project", "state"),
        "slots": lambda reservation: f"{reservation['slots']}/{reservation['count']}",
        "each": lambda reservation: Resources.parse(reservation["requests"]),
        "used": lambda reservation: reservation["used"],
        **_fields("workloads"),
        "nodes": lambda reservation: slots_text(reservation["nodes"]),
        **_fields("from", "until", "reason"),
    },
    "gangs": {
        **_fields("name", "project", "state", "members", "min", "started"),
        "topology key": lambda gang: gang.get("topologyKey"),
        **_fields("reason"),
    },
    "notes": _fields("worker", "about", "name", "text"),
}


def _free_columns(rows: Sequence[View], fields_of: Callable[[View], View]) -> Columns:
    """Returns a column for each field that any row has, titled with the field's name in plain words."""

    def cell(key: str, row: View) -> object:
        value = fields_of(row).get(key)
        if isinstance(value, dict):
            value = [f"{name}={text}" for name, text in value.items()]
        return " ".join(map(str, value)) if isinstance(value, list | tuple) else value

    keys = dict.fromkeys(key for row in rows for key in fields_of(row))
    return {re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower(): partial(cell, key) for key in keys}


_WIDE_COLUMNS: dict[str, Columns] = {
    "nodes": {
        "why": lambda node: node.get("fault") or ("drain" in node and node["drain"].reason) or None,
        "taints": lambda node: " ".join(map(taint_text, node["taints"])),
        "traits": lambda node: " ".join(node["traits"]),
        "labels": lambda node: pairs_text(node["labels"]),
    },
    "workloads": {
        **_fields("project", "priority", "service"),
        "migratable": lambda workload: "yes" if workload["migratable"] else "no",
        "gang": lambda workload: workload.get("gang", {}).get("name"),
        **_fields("reservation"),
        "labels": lambda workload: pairs_text(workload.get("labels", {})),
    },
    "moves": _fields("cause"),
    "pools": {**_fields("priority"), "labels": lambda pool: pairs_text(pool["template"].get("labels", {}))},
}


def columns_of(kind: str, views: Sequence[View], *, detailed: bool = False, wide: bool = False) -> Columns:
    """A kind with no columns of its own gets one for each field. `detailed` adds workloads' `details`."""
    columns = _node_columns(views) if kind == "nodes" else _COLUMNS.get(kind) or _free_columns(views, dict)
    if wide:
        columns = {**columns, **_WIDE_COLUMNS.get(kind, {})}
    if detailed:
        details = _free_columns(views, lambda workload: workload.get("details", {}))
        columns = {**columns, **{title: cell for title, cell in details.items() if title not in columns}}
    return columns


def print_views(kind: str, views: Sequence[View], *, detailed: bool = False, wide: bool = False) -> None:
    columns = columns_of(kind, views, detailed=detailed, wide=wide)
    print_table(list(columns), ([cell(view) for cell in columns.values()] for view in views))
