"""Reads the settings, and puts together the workers, platforms and connections that they describe.

Within `dunnage.cli` it may import `output`, `local` and `base`.
"""
