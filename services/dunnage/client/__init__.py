"""A client for a fleet's publishers and for its platform. It needs only nats-py, msgspec and the schemas."""

from dunnage.client.adapter import Adapter, Failed
from dunnage.client.connection import Client, Refused, connect

__all__ = ["Adapter", "Client", "Failed", "Refused", "connect"]
