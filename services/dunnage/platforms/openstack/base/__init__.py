"""The settings, names and data types that the rest of this platform shares. It imports none of that."""
