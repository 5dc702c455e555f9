"""The placement pipeline, which filters and weighs all nodes at once as NumPy columns.

This package may import `usage` and `model`.
"""
