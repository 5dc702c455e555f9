"""The plumbing that workers share: streams, the snapshot, mirrors, leases and settings.

It may import `dunnage.files`, the engine and the schemas.
"""
