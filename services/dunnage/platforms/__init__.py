"""One folder for each platform, which translates its objects, watches it and acts on it.

A platform implements the interfaces in `runtime/fleet/ports.py`. It may import `runtime`, `files` and
`engine`, and never another platform.
"""
