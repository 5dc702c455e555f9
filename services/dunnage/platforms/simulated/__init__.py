"""A platform whose workloads come and go, for the demo and for tests. It imports no other platform.

Like a real platform it lives outside the workers, in a NATS key-value entry. So the watcher and the actuator
can run in different processes, and either can be killed.
"""
