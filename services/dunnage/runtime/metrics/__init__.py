"""How a fleet and its workers are doing, as Prometheus gauges and as the answer of `status`."""
