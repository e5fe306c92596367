# Chart values for AKS, whose node pools often have these taints. The paths are the usual ones.
controller:
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}  # a system pool
policy:
  operandDefaults:
    tolerations:
      - {key: sku, value: gpu, effect: NoSchedule}
      - {key: kubernetes.azure.com/scalesetpriority, value: spot, effect: NoSchedule}
