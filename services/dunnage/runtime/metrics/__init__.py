"""How a fleet and its workers are doing, as Prometheus gauges and as the answer of `status`.

It may import `fleet`, `store`, `broker` and `base`.
"""
