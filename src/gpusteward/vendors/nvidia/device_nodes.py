"""Describes and makes the driver's device nodes and their /dev/char links. udev makes neither."""

import asyncio
import contextlib
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

from gpusteward.host import modules
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import character_majors, is_node
from gpusteward.vendors.nvidia import procfs, userspace
from gpusteward.vendors.nvidia.procfs import NodePermissions
from gpusteward.vendors.nvidia.userspace import UserspaceDriver
from gpusteward.vendors.types import TASK_TIMEOUT, DeviceNode, HostContext

UVM_NODES = ("nvidia-uvm", "nvidia-uvm-tools")  # by minor
CAPABILITY_FOLDER = "/dev/nvidia-caps/"

_NEW_INSTANCE_MODE = 0o444  # what the driver gives the capability of a new instance


def gpu_node(
    driver: UserspaceDriver, majors: Mapping[str, int], minor: int, mode: int | None = None
) -> DeviceNode:
    """Describe /dev/nvidiaN, whether or not it has been made."""
    return _node(driver, f"/dev/nvidia{minor}", "nvidia", _nvidia_major(majors), minor, mode)


def control_nodes(host: Host, driver: UserspaceDriver) -> tuple[DeviceNode, ...]:
    """Describe the nodes that a process needs with any GPU, whether or not they have been made."""

    def node(name: str, major: int | None, minor: int, mode: int | None) -> DeviceNode:
        return _node(driver, f"/dev/{name}", name, major, minor, mode)

    majors, mode = character_majors(host), procfs.node_permissions(host).required_mode
    major, uvm_major = _nvidia_major(majors), majors.get("nvidia-uvm")
    nodes = [node("nvidiactl", major, 255, mode)]
    uvm_mode = mode and mode & procfs.OPEN_TO_ALL  # the parameters add no bits to UVM's nodes
    nodes += (node(name, uvm_major, minor, uvm_mode) for minor, name in enumerate(UVM_NODES))
    modeset = node("nvidia-modeset", major, 254, mode)
    # Only graphics needs it, and headless hosts have none. A container always loads its module.
    expected = modules.loaded(host, "nvidia_modeset") and userspace.from_container(host, driver)
    if host.find(modeset.source) or (expected and mode is not None):
        nodes.append(modeset)
    return tuple(nodes)


def capability_nodes(
    host: Host, driver: UserspaceDriver, capabilities: Iterable[str]
) -> dict[str, DeviceNode]:
    """Describe the node of each MIG capability that exists, whether or not it has been made."""
    major, nodes = character_majors(host).get("nvidia-caps"), {}
    for capability in capabilities:
        if (minor := procfs.capability_minor(host, capability)) is not None:
            key = "compute-instance" if "/ci" in capability else "gpu-instance"
            mode = procfs.node_permissions(host, capability).required_mode
            nodes[capability] = _capability_node(driver, key, major, minor, mode)
    return nodes


def existing_gpu_nodes(host: Host, driver: UserspaceDriver) -> dict[str, str]:
    """Return nvidiactl and each GPU's node, as far as they exist, in the form of `View.nodes`."""
    return {
        f"/dev/{name}": f"{driver.dev_root}/dev/{name}"
        for name in host.names(f"{driver.dev_root}/dev")
        if re.fullmatch(r"nvidia(\d+|ctl)", name)
    }


def existing_capability_nodes(
    host: Host, driver: UserspaceDriver, gpu_minors: Iterable[int]
) -> dict[str, str]:
    """Return the `View.nodes` that let a task list and change the instances of these GPUs."""
    capabilities = procfs.management_capabilities(host, gpu_minors)
    nodes = capability_nodes(host, driver, capabilities).values()
    return {node.path: node.source for node in nodes if is_node(host, node.source, node.numbers)}


async def repair_nodes(context: HostContext, addresses: Sequence[str]) -> list[str]:
    """Correct the control nodes and these GPUs' nodes. Return an error for each left wrong."""
    wrong = await asyncio.to_thread(_wrong_nodes, context, addresses)
    return await _make_nodes(context.host, wrong)


async def make_capability_nodes(context: HostContext, gpu_minor: int) -> bool:
    """Make the missing nodes of a GPU's MIG instances. Return whether any were missing.

    A failure is not reported here, but by the code that later needs the node.
    """
    host, driver = context.host, userspace.find_driver(context)
    capabilities = procfs.management_capabilities(host, [gpu_minor])
    missing = {
        capability: node
        for capability, node in capability_nodes(host, driver, capabilities).items()
        if node.numbers and not is_node(host, node.source, node.numbers)
    }
    wanted = {node: procfs.node_permissions(host, path) for path, node in missing.items()}
    # For a user who is not root, the driver's setuid program makes them.
    if await _make_nodes(host, wanted) and userspace.find_program(host, driver, "nvidia-modprobe"):
        with contextlib.suppress(HostError):
            arguments = (word for capability in missing for word in ("-f", capability))
            await userspace.run(context, "nvidia-modprobe", *arguments)
    return bool(missing)


async def make_reserved_instance_nodes(context: HostContext, gpu_minor: int) -> dict[str, str]:
    """Make the nodes of the GPU instances that a GPU could be given. Return them as `View.nodes`.

    Only a process that opens a GPU instance's own node may give it compute instances, and a task
    can neither make a node nor see one that is made after it began. Raises HostError.
    """
    host, driver = context.host, userspace.find_driver(context)
    if (major := character_majors(host).get("nvidia-caps")) is None:
        return {}
    nodes = [
        _capability_node(driver, "gpu-instance", major, minor, _NEW_INSTANCE_MODE)
        for minor in await asyncio.to_thread(procfs.reserved_instance_minors, host, gpu_minor)
    ]
    wrong = [node for node in nodes if not _is_correct(host, node)]
    if errors := await _make_nodes(host, dict.fromkeys(wrong, NodePermissions(_NEW_INSTANCE_MODE))):
        raise HostError(errors[0])
    return {node.path: node.source for node in nodes}


def dev_char_links(host: Host, nodes: Iterable[DeviceNode], *, write: bool) -> list[str]:
    """Check each node's /dev/char link, and with `write` correct it. Return what stays wrong.

    systemd allows a container's devices by these names, and drops the rest when it reloads.
    """
    errors = []
    by_numbers = {node.numbers: node for node in nodes if node.path.startswith("/dev/nvidia")}
    for numbers, node in by_numbers.items():
        if numbers is None:
            continue
        path = "/dev/char/{}:{}".format(*numbers)
        in_dev = node.source.startswith("/dev/")
        target = posixpath.relpath(node.source, "/dev/char") if in_dev else node.source
        if _leads_to(host, path, target, node):
            continue
        if not write:
            errors.append(f"{path} does not lead to {node.source}")
            continue
        try:
            host.make_link(path, target)
        except OSError as error:
            errors.append(f"cannot link {path} to {node.source}: {error.strerror}")
    return errors


def _leads_to(host: Host, path: str, target: str, node: DeviceNode) -> bool:
    """Whether a link leads to the node. Another program's link to the same device is as good."""
    try:
        current_target = host.read_link(path)
    except OSError:
        current_target = ""
    return current_target in (target, node.source) or is_node(host, path, node.numbers)


def _nvidia_major(majors: Mapping[str, int]) -> int | None:
    return majors.get("nvidia") or majors.get("nvidia-frontend")


def _node(
    driver: UserspaceDriver, path: str, key: str, major: int | None, minor: int, mode: int | None
) -> DeviceNode:
    numbers = None if major is None else (major, minor)
    return DeviceNode(key, path, driver.dev_root + path, numbers, mode)


def _capability_node(
    driver: UserspaceDriver, key: str, major: int | None, minor: int, mode: int | None
) -> DeviceNode:
    return _node(driver, f"{CAPABILITY_FOLDER}nvidia-cap{minor}", key, major, minor, mode)


def _wrong_nodes(
    context: HostContext, addresses: Sequence[str]
) -> dict[DeviceNode, NodePermissions]:
    """Return each node that is missing, stale or closed, with the permissions to give it."""
    host, driver = context.host, userspace.find_driver(context)
    majors, default = character_majors(host), procfs.node_permissions(host)
    gpus = (procfs.gpu_information(host, address) for address in addresses)
    minors = [gpu.minor for gpu in gpus if gpu.minor is not None]
    wanted = {gpu_node(driver, majors, minor, default.required_mode): default for minor in minors}
    for node in control_nodes(host, driver):
        # NVIDIA's own programs make UVM's nodes alike under any parameters.
        wanted[node] = NodePermissions() if node.key in UVM_NODES else default
    if partitioned := [minor for minor in minors if procfs.instance_capabilities(host, minor)]:
        capabilities = procfs.management_capabilities(host, partitioned)
        for capability, node in capability_nodes(host, driver, capabilities).items():
            wanted[node] = procfs.node_permissions(host, capability)
    return {
        node: permissions
        for node, permissions in wanted.items()
        if node.numbers and not _is_correct(host, node)
    }


def _is_correct(host: Host, node: DeviceNode) -> bool:
    try:
        missing_bits = (node.mode or 0) & ~host.lstat(host.resolve(node.source)).mode
        return is_node(host, node.source, node.numbers) and not missing_bits
    except OSError:
        return False


async def _make_nodes(host: Host, nodes: Mapping[DeviceNode, NodePermissions]) -> list[str]:
    """Make the nodes, and return an error for each that could not be made."""
    errors = []
    for node, permissions in nodes.items():
        assert node.numbers
        if not permissions.managed:
            errors.append(f"{node.source} is wrong, and the module's parameters forbid making it")
            continue
        try:
            await asyncio.to_thread(host.make_node, node.source, node.numbers, permissions.mode)
            if any(permissions.owner):
                argv = ["chown", "{}:{}".format(*permissions.owner), node.source]
                await host.execute(argv, deadline=TASK_TIMEOUT)
        except OSError as error:
            errors.append(f"cannot make {node.source}: {error.strerror}")
        except HostError as error:
            errors.append(str(error))
    return errors
