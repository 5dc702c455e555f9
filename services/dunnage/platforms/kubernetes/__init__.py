"""Kubernetes as a platform: nodes are nodes, and pods are workloads.

Each layer imports only those after it: `dump` and `release`; `watch` and `act`; `neonvm`; `client`; `access`
and `translate`; `base`. `dump`, `translate` and `base` work without the extra's packages.
"""
