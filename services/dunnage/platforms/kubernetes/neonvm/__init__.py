"""The calls that NeonVM needs: approvals, migrations, and permits for the agents that scale its VMs.

It may import `client`, `translate` and `base`.
"""
