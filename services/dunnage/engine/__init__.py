"""Everything that decides. It is pure and synchronous: it does no I/O, and the time is passed in.

It may import `dunnage_schemas`. Its layers, lowest first, are model, usage, scoring, state, rules, planners.
"""
