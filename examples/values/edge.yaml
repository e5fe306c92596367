# Chart values for a site with nobody there, which may be a single node. They trade a pod's work
# for a GPU that comes back by itself. Give a distribution's file as well, if there is one.
policy:
  healing:
    # The only remedy for a GPU that is off the bus. It takes a site of one node down meanwhile.
    reboot: true
    # Nobody will run `gpusteward release`. A card that is dead for good costs two reboots each time.
    retryAfter: 24h
    # With one node, a PodDisruptionBudget may never allow an eviction. This overrides every
    # protection, but only for the pods of a broken GPU.
    forceAfter: 30m
    # Each reboot leaves the GPU pods that the kubelet has refused.
    deleteRejectedPods: true
  disruption:
    # A server with an emptyDir never ends, so a change would keep its GPU from new pods for ever.
    localData: Evict
    # These three are the defaults. Such a pod holds up a reboot only while its own GPU works.
    jobs: Wait     # a job ends by itself
    vms: Wait      # an eviction powers a VM off
    force: false   # nobody would create a bare pod again
