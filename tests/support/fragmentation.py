"""The `fragmentation` weigher in plain loops, learning the mix anew each time."""

from collections import Counter
from fractions import Fraction
from functools import cache
from math import ceil, gcd, log2, sqrt

from dunnage.engine.model.shape import labels_of, satisfies, selects, terms_of
from dunnage.engine.usage.sample import ticket_of
from tests.support.audit import charged, limit, recount, tenants


def sample(workloads):
    anchors = sorted(workloads, key=lambda one: ticket_of(one.name))[:8]
    if len(anchors) < 8:
        return anchors
    reach, newest = 256 * ticket_of(anchors[-1].name), max(one.arrival for one in anchors)
    return [one for one in workloads if ticket_of(one.name) <= reach and one.arrival <= newest]


def profiles(everyone):
    """By device, and under None for the workloads without any."""
    seated = [one for one in everyone if one.node and not (one.daemon or one.ballast)]
    found = {}
    for device in {name for one in seated for name in one.devices or [None]}:
        kind = sample([one for one in seated if device in (one.devices or [None])])
        kind = [one for one in kind if charged(one).get(device or "cpu")]
        if len(kind) >= (1 if device else 32):
            found[device] = _Profile(device, kind)
    return found


def score(profiles, workload, node, everyone):
    if not profiles:
        return 0
    wants, (reserved, used) = charged(workload), recount(everyone, node.name)
    before = {name: limit(node, name) - reserved[name] for name in (*node.capacity, *node.devices)}
    after = {name: before.get(name, 0) - wants.get(name, 0) for name in (*before, *wants)}
    gaps = {
        name: [max(0, 1000 - used[name, number]) for number in range(count)]
        for name, count in node.devices.items()
    }
    kinds = [name for name in gaps if name in profiles and any(gaps[name])]
    if not kinds and None in profiles and not any(wants.get(name) for name in profiles):
        kinds = [None]
    stranded = 0 if any(not one.daemon for one, _ in tenants(everyone, node.name)) else 0.1
    for kind in kinds:
        profile, own = profiles[kind], wants.get(kind or "cpu", 0)
        if kind:
            left = sorted(gaps[kind])
            for _ in range(ceil(own / 1000)):
                left[next(n for n, gap in enumerate(left) if gap >= min(own, 1000))] -= min(own, 1000)
            rooms = [sum(round(profile.fill(gap)) for gap in each) for each in (gaps[kind], left)]
        else:
            rooms = [profile.fill_cpu(max(0, free.get("cpu", 0))) for free in (before, after)]
        taken = profile.usable(rooms[0], before) - profile.usable(rooms[1], after)
        stranded += (taken * profile.demand(node) - own) / profile.unit
    return -stranded / (1 + abs(stranded)) / 2


def _coarse(value, steps):
    return 2 ** (round(log2(value) * steps) / steps) if value else 0


class _Profile:
    def __init__(self, device, workloads):
        lead, asks = device or "cpu", [charged(one) for one in workloads]
        self.total = sum(ask[lead] for ask in asks)
        self.unit = 1000 if device else _coarse(self.total / len(asks), 2)
        self.needs = {}
        for name, askers in Counter(name for ask in asks for name in ask if ask[name]).items():
            if name != lead and askers > len(asks) / 2:
                serves = Fraction(self.total, sum(ask.get(name, 0) for ask in asks))
                variance = sum((ask.get(name, 0) * serves - ask[lead]) ** 2 for ask in asks) / self.total
                self.needs[name] = _coarse(serves, 8), _coarse(variance, 2)
        self.constraints = Counter()
        for one, ask in zip(workloads, asks, strict=True):
            hard = tuple(rule for rule in one.node_affinity if not rule.weight)
            self.constraints[terms_of(one.selector), one.traits, one.forbidden_traits, hard] += ask[lead]
        shares = sorted((min(ask[lead], 1000) for ask in asks if device), reverse=True)
        gaps, smallest = [1000 - share for share in shares if share > 500], 501
        for share in shares:
            if share <= 500 and (fitting := [gap for gap in gaps if gap >= share]):
                gaps[gaps.index(min(fitting))] -= share
            elif share <= 500:
                smallest = share
        self.weights = {size: _coarse(n, 2) for size, n in Counter(shares).items() if size >= smallest}
        if not device:
            sizes = Counter(ask[lead] for ask in asks)
            self.weights = {size: _coarse(n, 2) for size, n in sizes.items() if n >= len(asks) / 32}
        self.fill = cache(self._fill)

    def fill_cpu(self, gap):
        if not self.weights:
            return gap
        grain = gcd(*self.weights)
        gap -= gap % grain
        like = min(gap, 16 * min(self.weights) - grain, 4095 * grain)
        return gap - like + self.fill(like)

    def _fill(self, gap):
        fitting = {size: weight for size, weight in self.weights.items() if size <= gap}
        filled = sum(weight * (size + self.fill(gap - size)) for size, weight in fitting.items())
        return filled / sum(fitting.values()) if fitting else 0

    def usable(self, room, free):
        shortfalls = [0]
        for name, (serves, variance) in self.needs.items():
            lack = room - free.get(name, 0) * serves
            shortfalls.append((lack + sqrt(lack**2 + room * variance)) / 2)
        return max(0, room - max(shortfalls))

    def demand(self, node):
        parts = 32
        for (terms, traits, forbidden, rules), amount in self.constraints.items():
            allowed = selects(terms, labels_of(node)) and all(satisfies(rule, node) for rule in rules)
            if not (allowed and set(traits) <= set(node.traits) and not set(forbidden) & set(node.traits)):
                parts -= round(32 * amount / self.total)
        return max(0, parts) / 32
