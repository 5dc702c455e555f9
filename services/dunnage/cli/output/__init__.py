"""Shows results to people, as tables and lines of text.

Within `dunnage.cli` it may import `local` and `base`.
"""
