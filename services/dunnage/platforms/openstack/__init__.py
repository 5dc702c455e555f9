"""OpenStack: Nova and Placement, and the external scheduler call that Cortex defined.

Each layer imports only those after it: `verify`; `watch` and `act`; `cortex`; `client`; `translate`; `base`.
"""
