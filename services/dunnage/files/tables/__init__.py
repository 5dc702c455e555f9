"""Reads CSV files of nodes, workloads and traces, as people and spreadsheets save them.

`rows` splits the text, `header` matches the titles to `columns` or to those of `exports`, `cells` and `dates`
parse the values, and `records` builds the objects.
This package may import the rest of `dunnage.files`, except `fleet`.
"""
