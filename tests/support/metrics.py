"""Scraped samples, to look values up in."""

import asyncio

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families


class Samples(list):
    """Each has a `name`, `labels` and a `value`."""

    @classmethod
    def parsed(cls, text):
        return cls(one for family in text_string_to_metric_families(text) for one in family.samples)

    @property
    def names(self):
        return {one.name for one in self}

    def matching(self, name, **labels):
        return [one for one in self if one.name == name and one.labels.items() >= labels.items()]

    def value(self, name, **labels):
        """That of the only such series, or None."""
        (value,) = [one.value for one in self.matching(name, **labels)] or [None]
        return value

    def by(self, label, name, **labels):
        return {one.labels[label]: one.value for one in self.matching(name, **labels)}


async def scrape(fleet=None):
    """What this process exports, for one fleet or for all."""
    samples = Samples.parsed((await asyncio.to_thread(generate_latest)).decode())
    return Samples(one for one in samples if fleet in (None, one.labels.get("fleet")))
