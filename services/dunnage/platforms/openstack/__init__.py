"""OpenStack: Nova and Placement, and the external scheduler call that Cortex defined."""
