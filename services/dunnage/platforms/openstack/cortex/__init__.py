"""Cortex's external scheduler call and its `Pipeline` manifests, in the engine's terms."""
