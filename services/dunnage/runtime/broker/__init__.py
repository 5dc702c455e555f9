"""Connections to NATS and Redis, and the reading and writing of NATS streams.

It may import `runtime.base`, `dunnage.files`, the engine and the schemas.
"""
