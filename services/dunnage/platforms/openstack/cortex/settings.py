"""How a fleet answers Nova, and where its Cortex pipelines are."""

from dunnage_schemas.base import Count, Schema, Text
from dunnage_schemas.quantities import Duration


class CortexSettings(Schema, frozen=True, kw_only=True):
    # Files of manifests, or folders of such files.
    pipelines: tuple[Text, ...] = ()
    # Nova fails on a host that it did not offer.
    nova_limit_hosts_to_request: bool = True
    evacuation_shuffle_k: Count = 3
    # It must outlast the time from an answer until the server is reported on its host.
    hold_for: Duration = Duration(minutes=1)
