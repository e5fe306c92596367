"""Multi-Instance GPU: dividing one GPU into instances that have their own memory and cores.

A GPU has up to eight memory slices and seven compute slices. A *GPU instance* takes adjacent memory
slices and some compute slices, as its *profile* says: 3g.40gb has three compute slices and 40 GB.
It holds one or more *compute instances*, and each of those is a device that a pod can be given.

`plan` and `placement` decide, `apply` and `mode` change the GPU, and `task` makes the NVML calls.
"""
