"""The placement pipeline, which filters and weighs all nodes at once as NumPy columns."""
