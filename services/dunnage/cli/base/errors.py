"""Defines the errors that end a command, each with its exit status."""


class BadInput(Exception):
    """The command line, a setting or a file is wrong. Exit status 2."""


class Failure(Exception):
    """The input was fine, but the command could not do what it was asked. Exit status 1."""
