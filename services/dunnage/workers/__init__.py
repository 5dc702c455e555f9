"""One module per worker. The rules are in the engine and the plumbing in the runtime.

A worker may import the runtime and all below it, but no other worker and no platform.
"""
