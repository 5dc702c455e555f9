"""A platform whose workloads come and go, for the demo and for tests.

Like a real one it lives outside the workers (in a NATS key-value entry), so the watcher and the actuator can
run in different processes, and either can be killed.
"""
