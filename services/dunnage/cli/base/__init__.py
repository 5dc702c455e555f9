"""The errors, options and terminal output that every command uses."""
