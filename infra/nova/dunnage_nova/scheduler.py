"""The filter asks Dunnage and drops the hosts that it refuses. The weigher applies its order.

Nova makes its host states anew for each request, so what is noted on them lasts exactly that long.
"""

# `nova.objects` has its classes only once Nova has registered them.
from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from nova import objects
from nova.scheduler import filters, utils, weights
from oslo_config import cfg
from oslo_log import log

from dunnage_nova.call import Answer, Caller
from dunnage_nova.memory import Memory
from dunnage_nova.options import settings

LOG = log.getLogger(__name__)


class _Standing(NamedTuple):
    server: str | None = None
    # How many hosts are ranked behind this one.
    ahead_of: int = 0
    unanswered: bool = False


def _standing(host: Any) -> _Standing:
    return getattr(host, "dunnage_standing", _Standing())


class DunnageFilter(filters.BaseHostFilter):
    """Name it last in `enabled_filters`, since the host that Dunnage ranks first is held for the server."""

    def __init__(self) -> None:
        super().__init__()
        self._memory = Memory()
        self._caller = Caller(self._memory)

    def filter_all(self, filter_obj_list: Iterable[Any], spec_obj: objects.RequestSpec) -> list[Any]:
        hosts, server = list(filter_obj_list), spec_obj.instance_uuid
        # A user can set the hint of a rebuild, but only Nova ties one to its host.
        if not hosts or (utils.request_is_rebuild(spec_obj) and spec_obj.force_hosts):
            return hosts
        # After the last server of a multiple boot, Nova filters once more to find alternates.
        # And once a call has failed, the other servers of that boot do not wait for it too.
        if _standing(hosts[0]).server == server or _standing(hosts[0]).unanswered:
            return hosts
        unanswered = False
        try:
            answer = self._caller.ask(spec_obj, self._weighed(hosts, spec_obj))
        except Exception as error:  # noqa: BLE001 - whatever went wrong, the fences must hold
            closed = settings().fail_closed or self._memory.has_fences()
            outcome = "no host is allowed" if closed else "Nova's own order stands"
            LOG.warning("Dunnage gave no answer for %s, so %s: %r", server, outcome, error)
            answer, unanswered = Answer([] if closed else [host.host for host in hosts], ranked=False), True
        places = {name: place for place, name in enumerate(reversed(answer.hosts))}
        allowed = [host for host in hosts if host.host in places]
        for host in allowed:
            host.dunnage_standing = _Standing(server, places[host.host] if answer.ranked else 0, unanswered)
        return allowed

    def _weighed(self, hosts: list[Any], spec: objects.RequestSpec) -> list[weights.WeighedHost]:
        """In Nova's own order, which a pipeline with no weighers keeps."""
        return weights.HostWeightHandler().get_weighed_objects(self._weighers, hosts, spec)

    @cached_property
    def _weighers(self) -> list[weights.BaseHostWeigher]:
        kinds = weights.HostWeightHandler().get_matching_classes(cfg.CONF.filter_scheduler.weight_classes)
        return [kind() for kind in kinds if not issubclass(kind, DunnageWeigher)]


class DunnageWeigher(weights.BaseHostWeigher):
    """Nova scales a weigher's results to between 0 and 1, so the place is in the multiplier instead."""

    minval, maxval = 0, 1

    def _weigh_object(self, host_state: Any, weight_properties: objects.RequestSpec) -> float:
        return 1.0

    def weight_multiplier(self, host_state: Any) -> float:
        return settings().rank_weight * _standing(host_state).ahead_of
