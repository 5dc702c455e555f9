"""The format in which Dunnage itself stores a fleet, as opposed to the files that people write.

It may import the rest of `dunnage.files`, the engine and the schemas. It talks to no server.
"""
