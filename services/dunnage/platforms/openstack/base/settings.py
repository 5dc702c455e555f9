"""Which cloud a fleet is, how to log in to it, and how often to read it."""

from typing import Literal

from dunnage.runtime.base.addresses import split_address, without_secrets
from dunnage_schemas.base import Name, NonEmpty, Schema, SecretSettings
from dunnage_schemas.quantities import Duration


class Broker(SecretSettings, frozen=True, kw_only=True):
    """A RabbitMQ that Nova sends its versioned notifications to."""

    SECRETS = ("url",)

    url: str | None = None
    url_file: NonEmpty | None = None
    exchange: Name = "nova"
    topic: Name = "versioned_notifications"

    def __post_init__(self) -> None:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("give exactly one of url and urlFile")
        if self.url is not None:
            broker_origin(self.url)


class OpenStackSettings(Schema, frozen=True, kw_only=True):
    # With none of the next three, it is the cloud that OS_CLOUD or the other OS_ variables describe.
    cloud: Name | None = None
    clouds_file: NonEmpty | None = None
    # A folder with a file for each value, as a mounted Secret has.
    secret_folder: NonEmpty | None = None
    region: Name | None = None
    interface: Literal["public", "internal", "admin"] | None = None
    ca_file: NonEmpty | None = None
    cert_file: NonEmpty | None = None
    key_file: NonEmpty | None = None
    timeout: Duration = Duration(seconds=60)
    interval: Duration = Duration(seconds=10)
    resync: Duration = Duration(minutes=15)
    notifications: tuple[Broker, ...] = ()
    overcommit_in: Literal["placement", "hypervisors"] = "placement"
    # For a cloud whose Nova has `skip_hypervisor_version_check_on_lm`.
    move_to_older_hypervisors: bool = False
    # A server is protected if its flavor's name matches a pattern, or this key of its metadata is true.
    protected_flavors: tuple[Name, ...] = ()
    protected_key: Name | None = "HA_Enabled"

    def __post_init__(self) -> None:
        if self.secret_folder and (self.cloud or self.clouds_file):
            raise ValueError("give secretFolder, or cloud and cloudsFile, not both")
        if self.key_file and not self.cert_file:
            raise ValueError("keyFile needs a certFile")
        if not (self.timeout and self.interval and self.resync):
            raise ValueError("timeout, interval and resync must be more than 0")


def broker_origin(url: str) -> str:
    """A broker's address without its user and password. Raises `ValueError`, which does not quote it."""
    parts = split_address(url, ("amqp", "amqps"))
    if parts is None or "," in parts.netloc:
        raise ValueError(
            "the url is not one address like amqp://user:password@rabbitmq:5672/; percent-encode its password"
        )
    return without_secrets(url)
