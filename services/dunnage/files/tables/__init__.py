"""Reads CSV files of nodes, workloads and traces, as people and spreadsheets save them.

`rows` splits the text and matches the titles to `columns`, `cells` parses the values, and `records` builds
the objects. This package may import the rest of `dunnage.files`, except `fleet`.
"""
