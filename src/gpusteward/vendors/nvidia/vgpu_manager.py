"""Tells when the vGPU manager's container has finished starting, which it writes nowhere.

Its script starts nvidia-vgpu-mgr, publishes its root, sleeps, and then enables the VFs of every
GPU with sriov-manage. It exits if that keeps failing, as it does while a GPU is open. The VFs
cannot be the sign: some GPUs get none, and the agent removes those that are not wanted.
"""

import os
import re

from gpusteward.host.base import Host

DAEMON = "nvidia-vgpu-mgr"

_SCRIPT_DELAY = 15  # seconds, unless DELAY_BEFORE_VF_CREATION says otherwise
_MARGIN = 5  # for what the script does before and after that sleep
_LONGEST_START = 600  # After this, the search of all processes is not worth making at each look.
_START_TIME = 19  # the field of /proc/PID/stat, counted from the one after the name


def is_starting(host: Host, pid: str) -> bool:
    """`pid` is that of the container's nvidia-vgpu-mgr."""
    fields = (host.text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    if len(fields) <= _START_TIME or not fields[_START_TIME].isdecimal():
        return False
    age = host.clock() - int(fields[_START_TIME]) / os.sysconf("SC_CLK_TCK")
    environment = host.text(f"/proc/{pid}/environ") or ""
    given = re.search(r"(?:^|\0)DELAY_BEFORE_VF_CREATION=(\d+)", environment)
    since_sleep = age - (int(given[1]) if given else _SCRIPT_DELAY)
    return since_sleep < _MARGIN or (since_sleep < _LONGEST_START and _enables_vfs(host, pid))


def _enables_vfs(host: Host, pid: str) -> bool:
    """The agent runs sriov-manage too, but in its own cgroup."""
    container = host.text(f"/proc/{pid}/cgroup")
    return any(
        host.text(f"/proc/{other}/comm") == "sriov-manage"
        and host.text(f"/proc/{other}/cgroup") == container
        for other in host.names("/proc")
        if other.isdecimal()
    )
