"""The calls to a cloud's services."""
