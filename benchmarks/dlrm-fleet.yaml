# The trace lists no nodes. Each shape is a common two-socket server that holds the largest request of its kind:
# 192 cores, 1,000 GiB, 996 GiB of disk and 100 rdma without a GPU; 24 cores, 400 GiB, 680 GiB and 75 with one.
# 100 rdma stands for one network card.
pools:
  - name: cpu
    max: 10000
    cost: 1
    template:
      capacity: {cpu: 192, memory: 1Ti, disk: 4Ti, rdma: 100}
  - name: gpu
    max: 10000
    cost: 4
    template:
      capacity: {cpu: 128, memory: 1Ti, disk: 8Ti, rdma: 400}
      devices: {gpu: 8}
