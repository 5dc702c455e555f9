"""Reads and writes users' files: fleet files, settings, policies and traces.

A YAML or JSON file passes through `text`, `syntax` and `convert`, which `documents` and `fleet` put together.
A CSV file passes through `text`, `tables` and `convert`. Every fault becomes a `BadFile` with a line.

This package may import `dunnage.engine` and `dunnage_schemas`.
"""
