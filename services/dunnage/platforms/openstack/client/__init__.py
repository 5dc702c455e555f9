"""The calls to a cloud's services. It may import `translate` and `base`."""
