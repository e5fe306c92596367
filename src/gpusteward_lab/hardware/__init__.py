"""A simulator of GPU hardware and its drivers, served in process or to a real kubelet's pods.

It follows the drivers' source and the vendors' manuals, never the product. From the bottom up:

- `models`, `spec`, `pci_topology` and `faults` describe a machine and what can go wrong with it.
- `state` holds all that lasts for one boot. `kernel/` and `userspace/` change that state.
- `files/` shows the state as sysfs, /proc and /dev.
- `machine` puts one lock around the state and its files.
- `abi/` (ioctls, NVML, CUDA and the like) and `programs/` are what processes call and run.
- `host` serves a machine to code in this process; `daemon/` and `shims/` serve it to real pods.
"""
