# With this folder installed, `dunnage plan` places `web` on `new`, and moves `db` there.
nodes:
  - {name: old, capacity: {cpu: 64}, labels: {generation: 2, retiring: yes}}
  - {name: middling, capacity: {cpu: 16}, labels: {generation: 4}}
  - {name: new, capacity: {cpu: 16}, labels: {generation: 5}}

workloads:
  - {name: db, requests: {cpu: 8}, node: old, migratable: true}
  - {name: web, requests: {cpu: 2}}
  - {name: giant, requests: {cpu: 32}}

policy:
  pipeline: hardware
  pipelines:
    hardware:
      filters: [{name: not-retiring}]
      weighers: [{name: newer, params: {latest: 5}}]
  detectors: [{name: retiring}]
