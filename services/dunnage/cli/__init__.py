"""The `dunnage` command line, which is also where workers, platforms and settings are put together.

It may import every other package. Its own layers, each of which imports only those after it, are `main` and
`compose`, `commands`, `support`, `config`, `output`, `local` and `base`.
"""
