# A NodePool whose nodes take no pods until their GPUs are proven. Karpenter expects somebody to
# lift a start-up taint, so it launches no more nodes meanwhile, and pods need no toleration.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: gpu
spec:
  disruption:
    # The default is at once, which takes a node away while it is emptied for a change or a repair.
    consolidateAfter: 30m
  template:
    metadata:
      labels:
        gpusteward.io/mode: container
        # Karpenter leaves room only for the DaemonSets that select these labels, as the agent's does.
        gpusteward.io/present: "true"
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.k8s.aws/instance-gpu-count, operator: Gt, values: ["0"]}
      startupTaints:
        - {key: gpusteward.io/not-ready, effect: NoSchedule}
