"""Runs traces and past logs through the engine on a virtual clock, to compare policies.

`run` drives the planners against a `platform`, and `measures` turns the facts into `results`.
This package may import `dunnage.files`, `dunnage.engine` and `dunnage_schemas`.
"""
