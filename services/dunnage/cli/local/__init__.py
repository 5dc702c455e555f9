"""Runs the private NATS and Redis servers of `up`, `demo` and the tests.

Within `dunnage.cli` it may import `base`.
"""
