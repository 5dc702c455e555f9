"""Reads CSV files of nodes and workloads, as people and spreadsheets save them.

`rows` splits the text, `headers` matches the titles to `columns`, `cells` parses the values, and `records`
builds the objects. This package may import the rest of `dunnage.files`, except `fleet` and `traces`.
"""
