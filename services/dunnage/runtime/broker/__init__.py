"""Connections to NATS and Redis, and the reading and writing of NATS streams."""
