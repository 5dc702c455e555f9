"""A feed of metrics from Prometheus queries, for a fleet of any platform. It imports no other platform."""
