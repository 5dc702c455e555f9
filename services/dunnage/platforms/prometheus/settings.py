"""Where a fleet's Prometheus is, and what to ask it."""

from typing import Annotated

from msgspec import Meta

from dunnage.runtime.base.addresses import split_address, without_secrets
from dunnage_schemas.base import Name, NonEmpty, Schema, SecretSettings
from dunnage_schemas.quantities import Duration


class Query(Schema, frozen=True, kw_only=True):
    query: NonEmpty
    metric: Name = "cpu_steal_pct"
    # The series labels that say what a value is about.
    workload_label: Name | None = None
    node_label: Name | None = None
    project_label: Name | None = None
    # Prometheus cannot tell the age of a computed value. Either a second query gives the Unix time of each
    # object's data, or the data is taken to be as old as it can be.
    sampled_at: NonEmpty | None = None
    lookback: Duration | None = None

    def __post_init__(self) -> None:
        if not self.labels:
            raise ValueError("give workloadLabel, nodeLabel or projectLabel, to say what a series is about")
        if self.sampled_at is not None and self.lookback is not None:
            raise ValueError("give sampledAt or lookback, not both")
        if self.lookback is not None and not self.lookback:
            raise ValueError("lookback must be more than 0")

    @property
    def labels(self) -> dict[str, str]:
        """The series label for each field of a metric that is to be filled."""
        fields = {"workload": self.workload_label, "node": self.node_label, "project": self.project_label}
        return {field: label for field, label in fields.items() if label}


class PrometheusSettings(SecretSettings, frozen=True, kw_only=True):
    SECRETS = ("url",)

    # Its user, path and parameters may be secret, so messages show `origin`.
    url: str
    queries: Annotated[tuple[Query, ...], Meta(min_length=1)]
    interval: Duration = Duration(seconds=30)
    timeout: Duration = Duration(seconds=10)
    token_file: NonEmpty | None = None
    ca_file: NonEmpty | None = None

    def __post_init__(self) -> None:
        parts = split_address(self.url, ("http", "https"))
        if parts is None or " " in self.url or not self.url.isprintable():
            raise ValueError(
                "url is not an address like http://prometheus:9090; percent-encode a password in it"
            )
        if self.token_file and "@" in parts.netloc:
            raise ValueError("give tokenFile or a user in the url, not both")
        if self.ca_file and parts.scheme != "https":
            raise ValueError("caFile needs an https url")
        if not (self.interval and self.timeout):
            raise ValueError("interval and timeout must be more than 0")

    @property
    def origin(self) -> str:
        return without_secrets(self.url)
