"""Turns Kubernetes' objects into Dunnage's. A function raises `ValueError` for what it cannot express.

Nothing here calls the cluster. Of this platform, it imports only `base`.
"""
