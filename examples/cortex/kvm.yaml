# Pipelines for KVM hosts. A flavor with capabilities:hypervisor_type=QEMU or CH gets one of the first two.
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata:
  name: kvm-general-purpose-load-balancing
spec:
  schedulingDomain: nova
  type: filter-weigher
  description: Evens out memory use, and leaves the largest hosts for the servers that need them.
  ignorePreselection: true
  filters:
    - name: filter_status_conditions
    - name: filter_host_instructions
    - name: filter_requested_destination
    - name: filter_correct_az
    - name: filter_capabilities
    - name: filter_image_properties
    - name: filter_has_requested_traits
    - name: filter_has_accelerators
    - name: filter_live_migratable
    - name: filter_instance_group_affinity
    - name: filter_instance_group_anti_affinity
    - name: filter_has_enough_capacity
    - name: filter_aggregate_metadata
    - name: filter_allowed_projects
    - name: filter_external_customer
      params:
        - key: domainNamePrefixes
          stringListValue: [customer-]
  weighers:
    - name: kvm_binpack
      multiplier: -1
      params:
        - key: resourceWeights
          floatMapValue: {memory: 1}
    - name: kvm_prefer_smaller_hosts
      params:
        - key: resourceWeights
          floatMapValue: {memory: 1}
    - name: kvm_instance_group_soft_affinity
---
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata:
  name: kvm-hana-bin-packing
spec:
  schedulingDomain: nova
  type: filter-weigher
  description: Fills one host before it starts on the next. It leaves out the filters that run in any case.
  ignorePreselection: true
  filters:
    - name: filter_live_migratable
    - name: filter_aggregate_metadata
    - name: filter_allowed_projects
    - name: filter_external_customer
      params:
        - key: domainNamePrefixes
          stringListValue: [customer-]
  weighers:
    - name: kvm_binpack
      params:
        - key: resourceWeights
          floatMapValue: {memory: 1}
    - name: kvm_prefer_smaller_hosts
      params:
        - key: resourceWeights
          floatMapValue: {memory: 1}
    - name: kvm_instance_group_soft_affinity
---
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata:
  name: kvm-report-capacity
spec:
  schedulingDomain: nova
  type: filter-weigher
  description: Lists the hosts that could take a flavor if they were empty. It never holds one.
  ignorePreselection: true
  filters:
    - name: filter_has_enough_capacity
      params:
        - key: ignoreAllocations
          boolValue: true
---
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata:
  name: kvm-descheduler
spec:
  schedulingDomain: nova
  type: detector
  description: Moves a server that loses more than a fifth of its CPU time to its neighbours.
  detectors:
    - name: avoid_high_steal_pct
      params:
        - key: maxStealPctOverObservedTimeSpan
          floatValue: 20
