"""Holds one module for each family of commands. `main` lists them.

Within `dunnage.cli` it may import `support`, `config`, `output`, `local` and `base`.
"""
