"""The settings, and the kinds and fields of the objects that Dunnage reads.

It imports nothing else of this platform.
"""
