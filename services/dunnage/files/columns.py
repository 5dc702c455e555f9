"""The CSV columns that we know, and the field that each one fills."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from dunnage.files import cells
from dunnage.files.errors import BadValue, closest, fold
from dunnage.files.scalars import read_integer


@dataclass(frozen=True)
class Column:
    """Fills `field`, or the entry `key` of it. With no field, the column is known and ignored."""

    field: str = ""
    key: str | None = None
    parse: cells.Parser = str
    numeric: bool = False


def _figure(field: str, key: str | None = None, parse: cells.Parser = str) -> Column:
    return Column(field, key, parse, numeric=True)


@dataclass(frozen=True)
class Layout:
    """The columns of one kind of file. A family is a prefix, such as `label` in `label:zone`."""

    noun: str
    columns: Mapping[str, Column]
    families: Mapping[str, Callable[[str], Column]]

    @cached_property
    def _by_fold(self) -> dict[str, Column]:
        return {fold(title): column for title, column in self.columns.items()}

    def knows(self, title: str) -> bool:
        prefix, colon, key = title.partition(":")
        return fold(prefix) in self.families and bool(key.strip()) if colon else _bare(title) in self._by_fold

    def column(self, title: str) -> Column:
        """The column for a title that the layout knows."""
        prefix, colon, key = (part.strip() for part in title.partition(":"))
        if not colon:
            return self._by_fold[_bare(title)]
        family = fold(prefix)
        if not prefix.islower() and key != key.lower():
            raise BadValue(f"case matters after the colon; write {family}:{key.lower()} or {family}:{key}")
        return self.families[family](key)

    def near_miss(self, title: str) -> str | None:
        """The known title that an unknown one was probably meant to be."""
        if match := re.fullmatch(r"([A-Za-z]+)\s*[:._/= -]\s*(.+)", title):
            family = closest(match[1], self.families, cutoff=0.8)
            if family and (":" in title or not closest(title, self.columns, cutoff=0.8)):
                return f"{family}:{match[2]}"
        if family := closest(title.rstrip(":"), self.families, cutoff=0.85):
            return f"{family}:NAME"
        for pattern, meant in _OTHER_WORDS.items():
            if re.fullmatch(pattern, _bare(title)):
                return meant
        # What resembles an ignored column can be ignored as well.
        match_title = closest(title, self.columns, cutoff=0.8)
        return match_title if match_title and self.columns[match_title].field else None


def _bare(title: str) -> str:
    return fold(re.sub(r"[()\[\]]", "", title))


# Ignoring one of these would leave a resource out.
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
        "version": _figure("version"),
        "traits": Column("traits", parse=cells.items),
        "cpu": _figure(amounts, "cpu"),
        "memory": _figure(amounts, "memory"),
        "disk": _figure(amounts, "disk"),
        "cpu_milli": _figure(amounts, "cpu", cells.in_unit("m")),
        "memory_mib": _figure(amounts, "memory", cells.in_unit("Mi")),
        "memory_gib": _figure(amounts, "memory", cells.in_unit("Gi")),
        "disk_gib": _figure(amounts, "disk", cells.in_unit("Gi")),
    }


NODES = Layout(
    "node",
    {
        **_shared("capacity"),
        "gpu": _figure("devices", "gpu", cells.device_count),
        "pool": Column("pool", parse=cells.reference),
        "taints": Column("taints", parse=cells.taints),
        **{field: Column(field, parse=cells.flag) for field in ("ready", "cordoned", "keep")},
        # openb
        "sn": Column("name"),
        "model": Column("labels", "model"),
    },
    {
        "label": lambda key: Column("labels", key),
        "resource": lambda key: _figure("capacity", key),
        "device": lambda key: _figure("devices", key, cells.device_count),
        "overcommit": lambda key: _figure("overcommit", key),
    },
)

# `start`, `end`, `gpuMilli`, `appName` and `appLimit` are not fields of a workload: records.py settles them.
WORKLOADS = Layout(
    "workload",
    {
        **_shared("requests"),
        "gpu": _figure("requests", "gpu"),
        "node": Column("node", parse=cells.reference),
        "priority": _figure("priority"),
        "createdAt": Column("createdAt"),
        "forbiddenTraits": Column("forbiddenTraits", parse=cells.items),
        "tolerations": Column("tolerations", parse=cells.tolerations),
        "group": Column("group", "name", cells.reference),
        "groupPolicy": Column("group", "policy", lambda cell: re.sub(r"[\s_]", "-", cell.lower())),
        "maxPerNode": _figure("group", "maxPerNode"),
        **{field: Column(field, parse=cells.flag) for field in ("migratable", "migrating", "alwaysMigrate")},
        "start": _figure("start", parse=cells.seconds),
        "end": _figure("end", parse=cells.seconds),
        # openb and dlrm
        "creation_time": _figure("start", parse=cells.seconds),
        "deletion_time": _figure("end", parse=cells.seconds),
        "scheduled_time": Column(),
        # openb
        "num_gpu": _figure("requests", "gpu", read_integer),
        "gpu_milli": _figure("gpuMilli", parse=read_integer),
        "gpu_spec": Column("selector", "model", lambda cell: cells.items(cells.reference(cell))),
        **dict.fromkeys(("qos", "pod_phase"), Column()),
        # dlrm
        "instance_sn": Column("name"),
        **{f"{name}_request": _figure("requests", name) for name in ("cpu", "gpu", "rdma")},
        **{f"{name}_request": _figure("requests", name, cells.in_unit("Gi")) for name in ("memory", "disk")},
        "app_name": Column("appName"),
        "max_instance_per_node": _figure("appLimit", parse=read_integer),
        **{f"{name}_limit": Column() for name in ("cpu", "gpu", "rdma", "memory", "disk")},
        "role": Column(),
    },
    {
        "selector": lambda key: Column("selector", key, cells.allowed_values),
        "resource": lambda key: _figure("requests", key),
        "device": lambda key: _figure("requests", key),
        "reserved": lambda key: _figure("reserved", key),
        "step": lambda key: _figure("step", key),
        "overcommit": lambda key: _figure("overcommit", key),
    },
)
