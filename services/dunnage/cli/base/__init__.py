"""Holds the errors, options and terminal output that every command uses.

It imports no other part of `dunnage.cli`.
"""
