# For tests only: the kinds under their real names. Their fields are not checked.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hypervisors.kvm.cloud.sap
spec:
  group: kvm.cloud.sap
  scope: Cluster
  names: {kind: Hypervisor, plural: hypervisors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reservations.cortex.cloud
spec:
  group: cortex.cloud
  scope: Cluster
  names: {kind: Reservation, plural: reservations}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
