# Three hosts of one rack, with room enough to empty any one of them.
nodes:
  - {name: hv1, capacity: {cpu: 16, memory: 64Gi}, labels: {rack: a}}
  - {name: hv2, capacity: {cpu: 16, memory: 64Gi}, labels: {rack: a}}
  - {name: hv3, capacity: {cpu: 16, memory: 64Gi}, labels: {rack: a}}
workloads:
  - {name: web, requests: {cpu: 4, memory: 16Gi}, node: hv1, migratable: true}
  - {name: api, requests: {cpu: 4, memory: 16Gi}, node: hv2, migratable: true}
  - {name: db, requests: {cpu: 8, memory: 32Gi}, node: hv3, migratable: true}
