# Follows the cluster of your current kubeconfig, and schedules the pods that have `schedulerName: dunnage`.
fleets:
  default:
    platform: kubernetes
