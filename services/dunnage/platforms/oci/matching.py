"""Which node is which instance."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from dunnage.engine.state import State
from dunnage.platforms.oci import ANNOTATION_PREFIX
from dunnage.platforms.oci.cloud import Instance, Reading
from dunnage.platforms.oci.settings import OciSettings, kind_of
from dunnage_schemas.inbound import NodeMatch
from dunnage_schemas.records import NodeRecord

Addresses = Mapping[str, frozenset[str]]

_NON_MEMBER = "non_pool_member"


def _stated(node: NodeRecord, key: str) -> Iterator[str]:
    """An OCID is too long for one label, so it is split over two."""
    if (prefix := node.labels.get(f"{key}_prefix")) and (suffix := node.labels.get(f"{key}_suffix")):
        yield f"{prefix}.{suffix}"
    if annotated := node.annotations.get(ANNOTATION_PREFIX + key):
        yield annotated


def instance_id(node: NodeRecord) -> str | None:
    """What the node says that it is. Another provider id, such as the one that k3s makes up, says nothing."""
    said = ((node.provider_id or "").removeprefix("oci://"), *_stated(node, "instance-id"))
    return next((one for one in said if kind_of(one) == "instance"), None)


class Roster:
    """A fleet's nodes by what tells them apart. It is good until one of them changes."""

    def __init__(self, state: State, *, use_non_member_annotation: bool) -> None:
        self._state = state
        self.outsiders = frozenset(
            name for name, node in state.nodes.items() if node.pool is None and not node.removing
        )
        self._by_id: dict[str, list[str]] = defaultdict(list)
        # These three hold only nodes that are still to be found. `_homes` has the pool that each may be in:
        # an OCID, "" for any, or None.
        self._by_address: dict[str, list[str]] = defaultdict(list)
        self._homes: dict[str, str | None] = {}
        self._faceless: list[str] = []
        for name, node in state.nodes.items():
            if identity := instance_id(node):
                self._by_id[identity].append(name)
                continue
            if node.machine:
                self._by_id[node.machine].append(name)
                # If it outlives its instance, another may have come up under its name and address.
                if node.pool or not node.ready:
                    continue
            said = list(_stated(node, "instancepool-id"))
            outside = ANNOTATION_PREFIX + "node-pool-id" in node.annotations or (
                use_non_member_annotation and _NON_MEMBER in said
            )
            self._homes[name] = None if outside else next(filter(kind_of, said), "")
            for address in node.addresses:
                self._by_address[address].append(name)
            if not (node.addresses or node.provider_id or node.machine or outside):
                self._faceless.append(name)

    @property
    def has_addresses(self) -> bool:
        """Whether any node is known by its addresses alone."""
        return bool(self._by_address)

    def to_look_up(self, reading: Reading) -> list[Instance]:
        """The instances whose addresses could lead to a node."""
        if not any(
            home in ("", reading.pool.id) and self._state.nodes[name].addresses
            for name, home in self._homes.items()
        ):
            return []
        return [one for one in reading.members if one.state == "RUNNING" and not self._is_found(one)]

    def match(self, reading: Reading, addresses: Addresses) -> dict[str, str]:
        """The instance of each node that is in the pool.

        Of two nodes that seem to be one instance, one is left over from earlier. It must not be the member,
        since removing it would take the instance from under the other.
        """
        matched: dict[str, str] = {}
        for instance in reading.members:
            near = (name for ip in addresses.get(instance.id, ()) for name in self._by_address.get(ip, ()))
            names = {*self._by_id.get(instance.id, ())}
            names |= {name for name in near if self._homes[name] in ("", reading.pool.id)}
            if names := names - matched.keys():
                matched[max(names, key=self._liveliness)] = instance.id
        return matched

    def may_be(self, instance: Instance, addresses: Addresses) -> bool:
        """Whether any node at all could be this instance, whatever pool it is said to be in."""
        return instance.id in self._by_id or any(
            ip in self._by_address for ip in addresses.get(instance.id, ())
        )

    def doubt(self, pool_id: str, matched: Mapping[str, str]) -> str | None:
        """Why an instance that seems to have no node might have one."""
        if self._faceless:
            return f"the node {min(self._faceless)} has neither a providerId nor addresses"
        lost = [name for name, home in self._homes.items() if home == pool_id and name not in matched]
        return f"the node {min(lost)} says that it is in the pool, but matches no instance" if lost else None

    def corrections(self, pool: str, matched: Mapping[str, str]) -> list[NodeMatch]:
        """What the ledger has to learn: who has left the pool, and who is in it."""
        nodes = self._state.nodes
        left = sorted(self._state.nodes_by_pool.of(pool) - matched.keys())
        return [NodeMatch(node=name, uid=nodes[name].uid, machine=nodes[name].machine) for name in left] + [
            NodeMatch(node=name, uid=node.uid, machine=machine, pool=pool)
            for name, machine in sorted(matched.items())
            if ((node := nodes[name]).pool, node.machine) != (pool, machine)
        ]

    def _is_found(self, instance: Instance) -> bool:
        return any(self._state.nodes[name].ready for name in self._by_id.get(instance.id, ()))

    def _liveliness(self, name: str) -> tuple[bool, bool, bool, str]:
        node = self._state.nodes[name]
        return node.ready, not self._state.accounts.of(name).empty, node.pool is not None, name


class Rosters:
    """Makes a roster anew only when a node has changed."""

    def __init__(self, settings: OciSettings) -> None:
        self._annotated = bool(settings.use_non_member_annotation)
        self._last: tuple[State, int, Roster] | None = None

    def of(self, state: State) -> Roster:
        if self._last is None or self._last[0] is not state or self._last[1] != state.refits:
            self._last = state, state.refits, Roster(state, use_non_member_annotation=self._annotated)
        return self._last[2]
