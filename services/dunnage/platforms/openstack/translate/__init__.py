"""Turns hosts and servers into nodes and workloads.

Nothing here calls the cloud or imports its SDK. Of this platform, it imports only `base`.
"""
