"""Makes the driver's device nodes and their /dev/char links, which udev knows nothing of."""

import asyncio
import contextlib
import posixpath
from collections.abc import Iterable, Mapping, Sequence

from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import character_majors, is_node
from gpusteward.vendors.nvidia import permissions, procfs, userspace
from gpusteward.vendors.nvidia.mig import caps
from gpusteward.vendors.nvidia.permissions import Permissions
from gpusteward.vendors.types import TASK_TIMEOUT, DeviceNode, HostContext


async def make(context: HostContext, addresses: Sequence[str]) -> list[str]:
    """Put right the control nodes and these GPUs' own. Return a sentence for each that is not."""
    return await _put(context.host, await asyncio.to_thread(_wrong, context, addresses))


async def make_capabilities(context: HostContext, minor: int) -> bool:
    """Make the missing nodes of a GPU's MIG instances. Return whether any were missing.

    Whoever then needs a node that could not be made says so.
    """
    host, found = context.host, userspace.find_driver(context)
    missing = {
        path: node
        for path, node in caps.nodes(host, found, caps.needed(host, [minor])).items()
        if node.numbers and not is_node(host, node.source, node.numbers)
    }
    wanted = {node: permissions.read(host, path) for path, node in missing.items()}
    # For a user who is not root, the driver's setuid program makes them.
    if await _put(host, wanted) and userspace.has_program(host, found, "nvidia-modprobe"):
        with contextlib.suppress(HostError):
            arguments = (word for path in missing for word in ("-f", path))
            await userspace.run(context, "nvidia-modprobe", *arguments)
    return bool(missing)


async def make_future_capabilities(context: HostContext, minor: int) -> dict[str, str]:
    """Make the nodes of the GPU instances that a GPU could be given, and return them for a view.

    Only a process that opens a GPU instance's own node may give it compute instances, and a task
    can neither make a node nor see one that is made after it began. Raises HostError.
    """
    host = context.host
    nodes = await asyncio.to_thread(
        caps.of_future_instances, host, userspace.find_driver(context), minor
    )
    wrong = [node for node in nodes if node.numbers and not _is_right(host, node)]
    if complaints := await _put(host, dict.fromkeys(wrong, Permissions(caps.ACCESS_MODE))):
        raise HostError(complaints[0])
    return {node.path: node.source for node in nodes if node.numbers}


async def _put(host: Host, nodes: Mapping[DeviceNode, Permissions]) -> list[str]:
    complaints = []
    for node, wanted in nodes.items():
        assert node.numbers
        if not wanted.managed:
            complaints.append(
                f"{node.source} is wrong, and the module's parameters forbid making it"
            )
            continue
        try:
            await asyncio.to_thread(host.make_node, node.source, node.numbers, wanted.mode)
            if any(wanted.owner):
                argv = ["chown", "{}:{}".format(*wanted.owner), node.source]
                await host.execute(argv, deadline=TASK_TIMEOUT)
        except OSError as error:
            complaints.append(f"cannot make {node.source}: {error.strerror}")
        except HostError as error:
            complaints.append(str(error))
    return complaints


def dev_char_links(host: Host, nodes: Iterable[DeviceNode], *, write: bool) -> list[str]:
    """systemd allows a container's devices by these names, and drops the rest when it reloads."""
    complaints = []
    ours = {node.numbers: node for node in nodes if node.path.startswith("/dev/nvidia")}
    for numbers, node in ours.items():
        if numbers is None:
            continue
        path = "/dev/char/{}:{}".format(*numbers)
        in_dev = node.source.startswith("/dev/")
        target = posixpath.relpath(node.source, "/dev/char") if in_dev else node.source
        if _leads_to(host, path, target, node):
            continue
        if not write:
            complaints.append(f"{path} does not lead to {node.source}")
            continue
        try:
            host.make_link(path, target)
        except OSError as error:
            complaints.append(f"cannot link {path} to {node.source}: {error.strerror}")
    return complaints


def _leads_to(host: Host, path: str, target: str, node: DeviceNode) -> bool:
    """Another program's link to the same device is as good."""
    try:
        spelt = host.read_link(path)
    except OSError:
        spelt = ""
    return spelt in (target, node.source) or is_node(host, path, node.numbers)


def _wrong(context: HostContext, addresses: Sequence[str]) -> dict[DeviceNode, Permissions]:
    host, found = context.host, userspace.find_driver(context)
    majors, usual = character_majors(host), permissions.read(host)
    described = (procfs.describe(host, address).minor for address in addresses)
    minors = [minor for minor in described if minor is not None]
    wanted = {userspace.gpu_node(found, majors, minor, usual.least): usual for minor in minors}
    for node in userspace.control_nodes(host, found):
        # NVIDIA's own programs make UVM's nodes alike under any parameters.
        wanted[node] = Permissions() if node.key in userspace.UVM_NODES else usual
    divided = [minor for minor in minors if caps.of_instances(host, minor)]
    for path, node in caps.nodes(
        host, found, caps.needed(host, divided) if divided else ()
    ).items():
        wanted[node] = permissions.read(host, path)
    return {node: how for node, how in wanted.items() if node.numbers and not _is_right(host, node)}


def _is_right(host: Host, node: DeviceNode) -> bool:
    try:
        lacks = (node.mode or 0) & ~host.lstat(host.resolve(node.source)).mode
        return is_node(host, node.source, node.numbers) and not lacks
    except OSError:
        return False
