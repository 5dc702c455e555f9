"""Does the work behind a command that is too long for the command's own module.

Within `dunnage.cli` it may import `config`, `output`, `local` and `base`.
"""
