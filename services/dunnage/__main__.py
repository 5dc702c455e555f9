"""Lets `python -m dunnage` stand in for the command."""

from dunnage.cli.main import main

main()
