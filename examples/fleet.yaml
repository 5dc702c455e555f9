# Try `dunnage plan examples/fleet.yaml`: every worker has something to do here.
nodes:
  - {name: n1, capacity: {cpu: 16, memory: 64Gi}, traits: [CUSTOM_GENERAL], pool: general}
  - {name: n2, capacity: {cpu: 16, memory: 64Gi}, traits: [CUSTOM_GENERAL], pool: general}
  - {name: gpu1, capacity: {cpu: 16, memory: 32Gi}, devices: {gpu: 2}, labels: {model: T4}}

workloads:
  - {name: db-1, requests: {cpu: 8, memory: 40Gi}, node: n1, group: {name: db, policy: anti-affinity}}
  - {name: db-2, requests: {cpu: 8, memory: 40Gi}, group: {name: db, policy: anti-affinity}}
  - {name: db-3, requests: {cpu: 8, memory: 40Gi}, group: {name: db, policy: anti-affinity}}
  - {name: cache, requests: {cpu: 2, memory: 12Gi}, node: n1, migratable: true}
  - name: api
    node: n1
    requests: {cpu: 4, memory: 8Gi}
    reserved: {cpu: 2, memory: 4Gi}
    step: {cpu: 1, memory: 2Gi}
  - {name: model, requests: {cpu: 2, memory: 8Gi, gpu: 0.5}, selector: {model: [T4, V100]}}

pools:
  - {name: general, max: 5, template: {capacity: {cpu: 16, memory: 64Gi}, traits: [CUSTOM_GENERAL]}}

policy:
  watermark: 0.9
  overcommit: [{hasTrait: CUSTOM_GENERAL, overcommit: {cpu: 4}}]
  packLeft: {fullPercent: 80, numAvoid: 1}
