"""The format in which Dunnage itself stores a fleet, as opposed to the files that people write."""
