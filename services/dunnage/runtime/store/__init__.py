"""One class for each place where a fleet is stored, such as its log, its inbox and its snapshot in Redis.

It may import `runtime.broker`, `runtime.base`, `dunnage.files`, the engine and the schemas.
"""
