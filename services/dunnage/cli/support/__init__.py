"""The work behind the commands that is too long for a command's own module."""
