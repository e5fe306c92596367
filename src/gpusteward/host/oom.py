"""Makes the kernel kill only a probe, and not the agent, when their container runs out of memory.

On cgroup v2 the kubelet sets memory.oom.group, so that all of a container's processes die
together. A limit on each child would not do instead: CUDA reserves far more address space than it
uses, so it cannot start under RLIMIT_AS.
"""

import asyncio
import logging
from pathlib import Path

log = logging.getLogger(__name__)

POLL_INTERVAL = 2.0


async def keep_group_kill_off(mount: Path = Path("/sys/fs/cgroup")) -> None:
    """Clear memory.oom.group in this process's cgroup, and again whenever it is set.

    The runtime sets it anew with each update of the container, as when the kubelet's static CPU
    policy changes the shared CPUs.
    """
    setting = _own_cgroup(mount) / "memory.oom.group"
    try:
        while True:
            if setting.read_text().strip() == "1":
                setting.write_text("0")
            await asyncio.sleep(POLL_INTERVAL)
    except FileNotFoundError:
        pass  # cgroup v1 kills one process at a time anyway
    except OSError as error:
        log.warning("a probe that runs out of memory will end the agent too: %s", error)


def _own_cgroup(mount: Path) -> Path:
    """Return the folder of this process's cgroup.

    A privileged container sees the node's whole hierarchy, and any other only its own part.
    """
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return mount / next(
        (line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""
    )
