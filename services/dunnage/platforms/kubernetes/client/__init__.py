"""The calls to an API server. It may import `access` and `base`."""
