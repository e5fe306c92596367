# Chart values for the cluster autoscaler, which counts a node as still starting while it has a
# taint under this prefix. Have the node group register its nodes with the same taint:
#   --register-with-taints=startup-taint.cluster-autoscaler.kubernetes.io/gpusteward:NoSchedule
# Start the autoscaler with this flag, or a node that is being changed stops its group from growing:
#   --status-taint=gpusteward.io/changing
policy:
  validation:
    taintKey: startup-taint.cluster-autoscaler.kubernetes.io/gpusteward
