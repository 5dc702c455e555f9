"""Follows Cortex's `Reservation` and `CommittedResource` objects in one or more Kubernetes clusters.

A cluster that does not have these kinds lists none. The objects of one that cannot be reached stay as they
were, and so does an object that can no longer be read.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from dunnage.platforms.openstack.base.cortex_payloads import CommitmentObject, ReservationObject
from dunnage.platforms.openstack.translate.reservations import CortexObjects
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.ports import ObjectKind, Objects
from dunnage_schemas.codec import convert

RESERVATIONS = ObjectKind("cortex.cloud", "v1alpha1", "reservations")
COMMITMENTS = ObjectKind("cortex.cloud", "v1alpha1", "committedresources")
_TYPES: dict[ObjectKind, Any] = {RESERVATIONS: ReservationObject, COMMITMENTS: CommitmentObject}


class CortexCache:
    def __init__(self, clusters: Sequence[Objects], changed: Callable[[], None]) -> None:
        self._clusters, self._changed = clusters, changed
        # By the cluster's number and the kind, and then by name.
        self._found: dict[tuple[int, ObjectKind], dict[str, Any]] = {}
        # This is set once every cluster has listed both kinds.
        self.listed = asyncio.Event()
        if not clusters:
            self.listed.set()

    def followers(self) -> list[Callable[[], Awaitable[None]]]:
        return [
            partial(self._follow, number, kind) for number in range(len(self._clusters)) for kind in _TYPES
        ]

    def objects(self) -> CortexObjects:
        """Objects of one name count once, since the settings may name a cluster twice."""
        merged: dict[ObjectKind, dict[str, Any]] = {kind: {} for kind in _TYPES}
        for (_, kind), found in sorted(self._found.items()):
            merged[kind] |= found
        reservations, commitments = ([*merged[kind].values()] for kind in (RESERVATIONS, COMMITMENTS))
        return CortexObjects(reservations, commitments, self.listed.is_set())

    async def _follow(self, number: int, kind: ObjectKind) -> None:
        faults: dict[str, str] = {}
        async for documents in self._clusters[number].follow(kind):
            earlier, told, faults = self._found.get((number, kind)), faults, {}
            found: dict[str, Any] = {}
            for document in documents:
                name = document["metadata"]["name"]
                try:
                    found[name] = convert(document, _TYPES[kind])
                except msgspec.ValidationError as error:
                    faults[name] = str(error)[:300]
                    found |= {name: earlier[name]} if earlier and name in earlier else {}
            for name, cause in sorted(faults.items() - told.items()):
                log.warning("an object of Cortex cannot be read", object=f"{kind.plural}/{name}", cause=cause)
            if found != earlier:
                self._found[number, kind] = found
                if len(self._found) == len(self._clusters) * len(_TYPES):
                    self.listed.set()
                self._changed()
