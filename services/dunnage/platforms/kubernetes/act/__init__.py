"""Carries decisions out in a cluster: bindings, evictions, marks and events.

It may import every folder of this platform but `watch`.
"""
