"""Which of a host's providers has which classes and traits.

A node has the traits and the room of all its providers together. That cannot show whether the provider of one
class has a trait, so the node also has a label that stands for its layout.
"""

from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from dunnage.platforms.openstack.base.payloads import Provider
from dunnage.platforms.openstack.translate.flavors import RequestGroup, RequestGroups

# This is the key of that label.
LAYOUT = "provider_layout"
# This one comes and goes with a compute service's status.
_DISABLED = "COMPUTE_STATUS_DISABLED"


class Part(NamedTuple):
    classes: frozenset[str]
    traits: frozenset[str]


Layout = frozenset[Part]


def layout_of(providers: Iterable[Provider]) -> Layout:
    return frozenset(
        Part(frozenset(provider.inventories), frozenset(provider.traits) - {_DISABLED})
        for provider in providers
    )


@lru_cache(maxsize=4096)
def name_of(layout: Layout) -> str:
    parts = sorted((sorted(part.classes), sorted(part.traits)) for part in layout)
    return sha256(repr(parts).encode()).hexdigest()[:12]


def can_serve(layout: Layout, groups: RequestGroups) -> bool:
    """Whether Placement would offer a host of this layout, if it had the room."""
    return all(
        any(_serve([part], group) for part in layout) if suffix else _serve(layout, group)
        for suffix, group in groups.items()
    )


def _serve(parts: Iterable[Part], group: RequestGroup) -> bool:
    """Whether providers can serve a group. Only the traits of one that gives a resource of it count."""
    giving = [
        part
        for part in parts
        if part.traits.isdisjoint(group.forbidden)
        and (not group.resources or not part.classes.isdisjoint(group.resources))
    ]
    classes = {name for part in giving for name in part.classes}
    traits = {trait for part in giving for trait in part.traits}
    return bool(giving) and classes >= group.resources.keys() and traits >= group.required
