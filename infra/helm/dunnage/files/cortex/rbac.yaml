# Lets the api follow Pipeline objects, and the watcher Cortex's reservations.
# The account is the one in ../kubernetes/rbac.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dunnage-pipelines
rules:
  - apiGroups: [cortex.cloud]
    resources: [pipelines, reservations, committedresources]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dunnage-pipelines
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dunnage-pipelines}
subjects:
  - {kind: ServiceAccount, name: dunnage, namespace: dunnage}
