"""What can be done to a full node besides its hardware: python -m ...mishaps WHAT PID [FOLDER]

PID is a process of the node. A process of its own does this, since it changes namespaces.
"""

import os
import sys

from gpusteward_lab import linux
from gpusteward_lab.cluster import network


def main(what: str, pid: str, folder: str = "") -> None:
    linux.setns(os.open(f"/proc/{pid}/ns/{'mnt' if folder else 'net'}", os.O_RDONLY))
    if folder:
        flags = linux.MS_REMOUNT | linux.MS_BIND | (linux.MS_RDONLY if what == "read-only" else 0)
        linux.mount("none", folder, flags=flags)
    else:
        network.lose_api_server(lost=what == "partition")


if __name__ == "__main__":
    main(*sys.argv[1:])
