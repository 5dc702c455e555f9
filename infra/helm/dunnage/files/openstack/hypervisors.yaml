# For each cluster that is listed under `hypervisorClusters`. The account is the one of
# infra/kubernetes/rbac.yaml. Leave out `patch` unless the settings say `overcommitIn: hypervisors`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dunnage-hypervisors
rules:
  - apiGroups: [kvm.cloud.sap]
    resources: [hypervisors]
    verbs: [list, watch, patch]
  - apiGroups: [cortex.cloud]
    resources: [reservations, committedresources]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dunnage-hypervisors
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dunnage-hypervisors}
subjects:
  - {kind: ServiceAccount, name: dunnage, namespace: dunnage}
