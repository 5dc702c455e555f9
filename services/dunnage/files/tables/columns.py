"""Lists the known CSV columns, and the field that each one fills."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from dunnage.files.errors import BadValue, closest, normalize
from dunnage.files.scalars import read_integer
from dunnage.files.tables import cells
from dunnage_schemas.quantities import Duration


@dataclass(frozen=True)
class Column:
    """A column fills `field`, or the entry `key` of it. With no field, it is known and ignored."""

    field: str = ""
    key: str | None = None
    parse: cells.Parser = str
    numeric: bool = False


def _numeric(field: str, key: str | None = None, parse: cells.Parser = str) -> Column:
    return Column(field, key, parse, numeric=True)


@dataclass(frozen=True)
class Layout:
    """The columns of one kind of file. A family is a prefix, such as `label` in `label:zone`."""

    noun: str
    columns: Mapping[str, Column]
    families: Mapping[str, Callable[[str], Column]]

    @cached_property
    def _by_normal_form(self) -> dict[str, Column]:
        return {normalize(title): column for title, column in self.columns.items()}

    def knows(self, title: str) -> bool:
        prefix, colon, key = title.partition(":")
        if colon:
            return normalize(prefix) in self.families and bool(key.strip())
        return _normal_title(title) in self._by_normal_form

    def column(self, title: str) -> Column:
        """Returns the column for a title that the layout knows."""
        prefix, colon, key = (part.strip() for part in title.partition(":"))
        if not colon:
            return self._by_normal_form[_normal_title(title)]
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
        for pattern, meant in _OTHER_WORDS.items():
            if re.fullmatch(pattern, _normal_title(title)):
                return meant
        # What resembles an ignored column can be ignored as well.
        match_title = closest(title, self.columns, cutoff=0.8)
        return match_title if match_title and self.columns[match_title].field else None


def _normal_title(title: str) -> str:
    return normalize(re.sub(r"[()\[\]]", "", title))


# These titles are refused and not ignored, since ignoring one would leave a resource out.
_OTHER_WORDS = {
    r"(num|total)?(v?cpus?|cores?)(cores|count|m|millis?|millicores)?": "cpu",
    r"(total)?(mem|memory|ram)(size)?([kmgt]i?b?|bytes)?": "memory",
    r"(total)?(disk|storage)(size)?([kmgt]i?b?|bytes)?": "disk",
    r"(num|total)?gpus?(count)?": "gpu",
}


def _shared(amounts: str) -> dict[str, Column]:
    return {
        "name": Column("name"),
        "uid": Column("uid"),
        "version": _numeric("version"),
        "traits": Column("traits", parse=cells.items),
        "cpu": _numeric(amounts, "cpu"),
        "memory": _numeric(amounts, "memory"),
        "disk": _numeric(amounts, "disk"),
        "cpu_milli": _numeric(amounts, "cpu", cells.in_unit("m")),
        "memory_mib": _numeric(amounts, "memory", cells.in_unit("Mi")),
        "memory_gib": _numeric(amounts, "memory", cells.in_unit("Gi")),
        "disk_gib": _numeric(amounts, "disk", cells.in_unit("Gi")),
    }


NODES = Layout(
    "node",
    {
        **_shared("capacity"),
        "gpu": _numeric("devices", "gpu", cells.device_count),
        "pool": Column("pool", parse=cells.reference),
        "taints": Column("taints", parse=cells.taints),
        **{field: Column(field, parse=cells.flag) for field in ("ready", "fenced", "cordoned", "keep")},
        # Alibaba's openb trace has these.
        "sn": Column("name"),
        "model": Column("labels", "model"),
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
    {
        **_shared("requests"),
        "gpu": _numeric("requests", "gpu"),
        "node": Column("node", parse=cells.reference),
        "priority": _numeric("priority"),
        "createdAt": Column("createdAt"),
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
    },
    {
        "selector": lambda key: Column("selector", key, cells.allowed_values),
        "resource": lambda key: _numeric("requests", key),
        "device": lambda key: _numeric("requests", key),
        "reserved": lambda key: _numeric("reserved", key),
        "step": lambda key: _numeric("step", key),
        "overcommit": lambda key: _numeric("overcommit", key),
    },
)
