# Pipelines for flavors with capabilities:hypervisor_type="VMware vCenter Server".
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata:
  name: vmware-general-purpose-load-balancing
spec:
  schedulingDomain: nova
  type: filter-weigher
  description: Evens out memory use, and marks a host down as its CPU contention nears 10 percent.
  weighers:
    - name: vmware_binpack
      multiplier: -1
      params:
        - key: resourceWeights
          floatMapValue: {memory: 1}
    - name: vmware_avoid_short_term_contended_hosts
      params: &contention
        - {key: avgCPUContentionUpperBound, floatValue: 10}
        - {key: avgCPUContentionActivationUpperBound, floatValue: -0.75}
        - {key: maxCPUContentionUpperBound, floatValue: 10}
        - {key: maxCPUContentionActivationUpperBound, floatValue: -0.25}
    - name: vmware_avoid_long_term_contended_hosts
      params: *contention
---
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata:
  name: vmware-hana-bin-packing
spec:
  schedulingDomain: nova
  type: filter-weigher
  description: With no weighers, Nova's own order stands.
