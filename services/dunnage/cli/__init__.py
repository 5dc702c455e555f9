"""Commands, wiring and the local server launcher."""
