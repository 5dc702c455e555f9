"""Lists the known CSV columns, and the field that each one fills."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dunnage.engine.planners.prices import PRICE_LABEL
from dunnage.files.errors import BadValue, closest, normalize
from dunnage.files.scalars import read_integer
from dunnage.files.tables import cells
from dunnage_schemas.quantities import Duration


class Column(NamedTuple):
    """A column fills `field`, or the entry `key` of it. With no field, it is known and ignored."""

    field: str = ""
    key: str | None = None
    parse: cells.Parser = str
    numeric: bool = False
    # Its unit is so small that its numbers are whole, and so `524,288` has a thousands separator.
    whole: bool = False
    dated: bool = False
    # Its title is a common word. It gives way to a column that fills the same field under Dunnage's title.
    weak: bool = False


def _numeric(field: str, key: str | None = None, parse: cells.Parser = str) -> Column:
    return Column(field, key, parse, numeric=True)


def amount_in(field: str, resource: str, unit: str) -> Column:
    """A column whose title gives the unit of its numbers."""
    return Column(field, resource, cells.in_unit(unit), numeric=True, whole=unit in ("m", "Ki", "Mi"))


def _weak(column: Column, *titles: str) -> dict[str, Column]:
    return dict.fromkeys(titles, column._replace(weak=True))


@dataclass(frozen=True)
class Layout:
    """The columns of one kind of file. A family is a prefix, such as `label` in `label:zone`."""

    noun: str
    # The field that holds its amounts.
    amounts: str
    columns: Mapping[str, Column]
    families: Mapping[str, Callable[[str], Column]]

    @cached_property
    def _by_normal_form(self) -> dict[str, Column]:
        return {normalize(title): column for title, column in self.columns.items()}

    def knows(self, title: str) -> bool:
        prefix, colon, key = title.partition(":")
        if colon:
            return normalize(prefix) in self.families and bool(key.strip())
        return self._plain_column(title) is not None

    def owns(self, title: str) -> bool:
        """Whether the title is one of Dunnage's own, and not only a common word for it."""
        column = self._by_normal_form.get(normal_title(title))
        return self.knows(title) if ":" in title else column is not None and not column.weak

    def _plain_column(self, title: str) -> Column | None:
        normal = normal_title(title)
        if normal in self._by_normal_form:
            return self._by_normal_form[normal]
        for resource, pattern in _SIZE_TITLES.items():
            if match := pattern.fullmatch(normal):
                # Inventories write MB and GB for what they count in powers of two.
                unit = match.groupdict().get("unit")
                return (
                    amount_in(self.amounts, resource, f"{unit.upper()}i") if unit else self.columns[resource]
                )
        return None

    def column(self, title: str) -> Column:
        """Returns the column for a title that the layout knows."""
        prefix, colon, key = (part.strip() for part in title.partition(":"))
        if not colon and (column := self._plain_column(title)):
            return column
        family = normalize(prefix)
        if not prefix.islower() and key != key.lower():
            raise BadValue(f"case matters after the colon; write {family}:{key.lower()} or {family}:{key}")
        return self.families[family](key)

    def near_miss(self, title: str) -> str | None:
        """Returns the known title that an unknown one was probably meant to be."""
        if match := re.fullmatch(r"([A-Za-z]+)\s*[:._/= -]\s*(.+)", title):
            family = closest(match[1], self.families, cutoff=0.8)
            if family and (":" in title or not closest(title, self.columns, cutoff=0.8)):
                return f"{family}:{match[2]}"
        if family := closest(title.rstrip(":"), self.families, cutoff=0.85):
            return f"{family}:NAME"
        # What resembles an ignored column or a common word can be ignored.
        own = (known for known, column in self.columns.items() if not column.weak)
        match_title = closest(title, own, cutoff=0.8)
        return match_title if match_title and self.columns[match_title].field else None


def normal_title(title: str) -> str:
    return normalize(re.sub(r"[()\[\]]", "", unicodedata.normalize("NFKC", title)))


_COUNT, _UNIT = r"(?:#|num|numberof|total)?", r"(?:size|total)?(?:(?:in)?(?P<unit>[kmgt])i?b?|bytes)?"
_SIZE_TITLES = {
    "cpu": re.compile(rf"{_COUNT}(?:v?cpus?|cores?)(?:cores|count|total)?"),
    "memory": re.compile(rf"(?:total)?(?:mem|memory|ram){_UNIT}"),
    "disk": re.compile(rf"(?:total)?(?:disk|storage){_UNIT}"),
    "gpu": re.compile(rf"{_COUNT}gpus?(?:count)?"),
}


def _shared(amounts: str) -> dict[str, Column]:
    return {
        "name": Column("name"),
        "uid": Column("uid"),
        "id": Column(),
        "version": _numeric("version"),
        "traits": Column("traits", parse=cells.items),
        "cpu": _numeric(amounts, "cpu"),
        "memory": _numeric(amounts, "memory"),
        "disk": _numeric(amounts, "disk"),
        "cpu_milli": amount_in(amounts, "cpu", "m"),
        **dict.fromkeys(("cpu_m", "cpu_millis", "cpu_millicores"), amount_in(amounts, "cpu", "m")),
        "memory_mib": amount_in(amounts, "memory", "Mi"),
        "memory_gib": amount_in(amounts, "memory", "Gi"),
        "disk_gib": amount_in(amounts, "disk", "Gi"),
    }


NODES = Layout(
    "node",
    "capacity",
    {
        **_shared("capacity"),
        "gpu": _numeric("devices", "gpu", cells.device_count),
        "pool": Column("pool", parse=cells.reference),
        "taints": Column("taints", parse=cells.taints),
        **{field: Column(field, parse=cells.flag) for field in ("ready", "fenced", "cordoned", "keep")},
        # Alibaba's openb trace has these.
        "sn": Column("name"),
        "model": Column("labels", "model"),
        # Inventories have these. A state is no field of a node, so `records` converts it.
        **_weak(Column("name"), "hostname", "host", "node", "node name", "server", "hypervisor hostname"),
        **{title: Column("state", title, cells.node_state, weak=True) for title in ("state", "status")},
        **{key: Column("labels", key, weak=True) for key in ("rack", "zone", "cluster", "datacenter")},
        **_weak(Column("labels", "instance-type"), "instance type"),
        **_weak(_numeric("labels", PRICE_LABEL), "price"),
    },
    {
        "label": lambda key: Column("labels", key),
        "resource": lambda key: _numeric("capacity", key),
        "device": lambda key: _numeric("devices", key, cells.device_count),
        "overcommit": lambda key: _numeric("overcommit", key),
    },
)

# `start`, `end`, `duration`, `gpuMilli`, `appName` and `appLimit` are no fields of a workload, so `records`
# converts them.
WORKLOADS = Layout(
    "workload",
    "requests",
    {
        **_shared("requests"),
        "gpu": _numeric("requests", "gpu"),
        "node": Column("node", parse=cells.reference),
        "priority": _numeric("priority"),
        "createdAt": Column("createdAt", dated=True),
        "forbiddenTraits": Column("forbiddenTraits", parse=cells.items),
        "tolerations": Column("tolerations", parse=cells.tolerations),
        "group": Column("group", "name", cells.reference),
        "groupPolicy": Column("group", "policy", lambda cell: re.sub(r"[\s_]", "-", cell.lower())),
        "maxPerNode": _numeric("group", "maxPerNode"),
        **{field: Column(field, parse=cells.flag) for field in ("migratable", "migrating", "alwaysMigrate")},
        **{field: Column(field, parse=cells.flag) for field in ("preempts", "preemptible", "protected")},
        "project": Column("project", parse=cells.reference),
        "gang": Column("gang", "name", cells.reference),
        "gangMin": _numeric("gang", "min"),
        "gangTopologyKey": Column("gang", "topologyKey", cells.reference),
        "budgets": Column("budgets", parse=lambda cell: cells.items(cells.reference(cell))),
        **{field: _numeric(field, parse=cells.length) for field in ("runtime", "gracePeriod")},
        "duration": _numeric(
            "duration", parse=lambda cell: Duration.parse(cells.length(cell)).total_seconds()
        ),
        "start": _numeric("start", parse=cells.seconds),
        "end": _numeric("end", parse=cells.seconds),
        # Alibaba's openb and dlrm traces both have these.
        "creation_time": _numeric("start", parse=cells.seconds),
        "deletion_time": _numeric("end", parse=cells.seconds),
        "scheduled_time": Column(),
        # Alibaba's openb trace has these.
        "num_gpu": _numeric("requests", "gpu", read_integer),
        "gpu_milli": _numeric("gpuMilli", parse=read_integer),
        "gpu_spec": Column("selector", "model", lambda cell: cells.items(cells.reference(cell))),
        **dict.fromkeys(("qos", "pod_phase"), Column()),
        # Alibaba's dlrm trace has these.
        "instance_sn": Column("name"),
        **{f"{name}_request": _numeric("requests", name) for name in ("cpu", "gpu", "rdma")},
        **{f"{name}_request": _numeric("requests", name, cells.in_unit("Gi")) for name in ("memory", "disk")},
        "app_name": Column("appName"),
        "max_instance_per_node": _numeric("appLimit", parse=read_integer),
        **{f"{name}_limit": Column() for name in ("cpu", "gpu", "rdma", "memory", "disk")},
        "role": Column(),
        # Inventories have these.
        **_weak(Column("name"), "vm", "vm name", "instance name", "hostname"),
        **_weak(
            Column("node", parse=cells.reference), "host", "hypervisor", "hypervisor hostname", "node name"
        ),
        **_weak(Column("project", parse=cells.reference), "tenant"),
        **_weak(Column("stopped", parse=cells.is_stopped), "power state"),
    },
    {
        "label": lambda key: Column("labels", key),
        "selector": lambda key: Column("selector", key, cells.allowed_values),
        "resource": lambda key: _numeric("requests", key),
        "device": lambda key: _numeric("requests", key),
        "reserved": lambda key: _numeric("reserved", key),
        "step": lambda key: _numeric("step", key),
        "overcommit": lambda key: _numeric("overcommit", key),
    },
)
