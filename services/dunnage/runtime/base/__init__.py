"""What every process needs before it talks to a server: tasks, the clock, logs and settings.

It imports no other folder of `runtime`.
"""
