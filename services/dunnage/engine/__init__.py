"""The rules of placement. Pure and synchronous: no I/O, and the clock is passed in."""
