"""Oracle Cloud instance pools as a fleet's pools.

The surveyor runs in the watcher and only reads. The resizer runs in the actuator. They share nothing but the
log and the cloud, so either can be killed at any moment. Only `sdk` and `credentials` import the SDK, and
nothing here imports another platform.
"""

# The node annotations that say which instance a node is.
ANNOTATION_PREFIX = "oci.oraclecloud.com/"
