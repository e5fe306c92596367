"""Inject a fault into a full node: python -m gpusteward_lab.full.node_faults FAULT PID [FOLDER]

`partition` and `rejoin` cut off and restore the API server. `read-only` and `writable` remount
FOLDER. PID is a process of the node. This needs a process of its own, since it changes namespaces.
"""

import os
import sys

from gpusteward_lab import linux
from gpusteward_lab.cluster import network


def main(fault: str, pid: str, folder: str = "") -> None:
    linux.setns(os.open(f"/proc/{pid}/ns/{'mnt' if folder else 'net'}", os.O_RDONLY))
    if folder:
        flags = linux.MS_REMOUNT | linux.MS_BIND | (linux.MS_RDONLY if fault == "read-only" else 0)
        linux.mount("none", folder, flags=flags)
    else:
        network.block_api_server(blocked=fault == "partition")


if __name__ == "__main__":
    main(*sys.argv[1:])
