# Spread workloads, never move them, and keep room for two large ones.
pipeline: spread
headroom:
  - {count: 2, requests: {cpu: 8, memory: 32Gi}}
