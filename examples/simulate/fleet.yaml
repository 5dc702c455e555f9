pools:
  - name: general
    min: 1
    max: 100
    cost: 0.8
    template:
      capacity: {cpu: 16, memory: 64Gi}
