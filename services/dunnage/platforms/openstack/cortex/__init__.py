"""Answers Nova through Cortex's external scheduler call, with the pipelines of Cortex's manifests.

`routes.CortexApi` is what the api worker is given. This package may import OpenStack's `client`, `translate`
and `base`, and the runtime and the layers below it.
"""
