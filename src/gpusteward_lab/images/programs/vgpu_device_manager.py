"""A stand-in for NVIDIA's vGPU device manager, for both kinds of node.

Like the real one it knows only mdev, follows its node's label and evicts nobody. It is a file of
its own in its image, so it imports nothing of the lab.
"""

import asyncio
import logging
import os
import posixpath
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import yaml

from gpusteward import service
from gpusteward.host.base import Host, HostError
from gpusteward.host.local import LocalHost
from gpusteward.kube.api import MERGE, Api

log = logging.getLogger(__name__)

_VARIABLES = ("NODE_NAME", "NAMESPACE", "CONFIG_FILE", "DEFAULT_VGPU_CONFIG")
_LABEL = "nvidia.com/vgpu.config"
_PCI, _PARENTS, _MDEVS = "/sys/bus/pci/devices", "/sys/class/mdev_bus", "/sys/bus/mdev/devices"


def check(env: Mapping[str, str]) -> None:
    """Raise ValueError if a variable that the real program needs is not set."""
    if missing := [name for name in _VARIABLES if not env.get(name)]:
        raise ValueError(f"not set: {', '.join(missing)}")


async def serve(host: Host, api: Api, env: Mapping[str, str], config: str) -> NoReturn:
    """Apply the configuration that the node's label names, whenever the label changes."""
    node = f"/api/v1/nodes/{env['NODE_NAME']}"

    async def report(state: str) -> None:
        await api.send("PATCH", node, {"metadata": {"labels": {f"{_LABEL}.state": state}}}, MERGE)

    tried = None
    while True:
        labels = msgspec.json.decode(await api.get(node))["metadata"]["labels"]
        if (name := labels.get(_LABEL) or env["DEFAULT_VGPU_CONFIG"]) != tried:
            tried = name
            await report("pending")
            try:
                await apply(host, yaml.safe_load(config)["vgpu-configs"][name])
            except (HostError, KeyError) as error:
                log.error("cannot apply %s: %r", name, error)
                await report("failed")
            else:
                await report("success")
        await asyncio.sleep(1)


async def apply(host: Host, entries: list[dict[str, Any]]) -> None:
    """Give each GPU the vGPUs of the entries that select it."""
    for index, gpu in enumerate(_gpus(host)):
        device_id = f"{host.text(f'{_PCI}/{gpu}/device')}10de"
        for entry in entries:
            filters = entry.get("device-filter") or device_id
            device_ids = [
                device_filter.lower()
                for device_filter in ([filters] if isinstance(filters, str) else filters)
            ]
            if device_id in device_ids and (entry["devices"] == "all" or index in entry["devices"]):
                await _lay_out(host, gpu, Counter(entry["vgpu-devices"]))


def _gpus(host: Host) -> list[str]:
    return [
        address
        for address in host.names(_PCI)
        if host.text(f"{_PCI}/{address}/vendor") == "0x10de"
        and (host.text(f"{_PCI}/{address}/class") or "").startswith("0x03")
        and not host.link_name(f"{_PCI}/{address}/physfn")
    ]


async def _lay_out(host: Host, gpu: str, wanted: Counter[str]) -> None:
    """Replace a GPU's vGPUs by the wanted ones, unless it has exactly those."""
    parents = [
        parent
        for parent in host.names(_PARENTS)
        if gpu in (parent, host.link_name(f"{_PCI}/{parent}/physfn"))
    ]
    mdevs = [
        f"{_MDEVS}/{name}"
        for name in host.names(_MDEVS)
        if posixpath.dirname(host.read_link(f"{_MDEVS}/{name}")).endswith(tuple(parents))
    ]
    if Counter(_type_name(host, f"{mdev}/mdev_type") for mdev in mdevs) == wanted:
        return
    for mdev in mdevs:
        await host.set(f"{mdev}/remove", "1")
    folders = [f"{_PARENTS}/{parent}/mdev_supported_types" for parent in parents]
    types = [f"{folder}/{name}" for folder in folders for name in host.names(folder)]
    for name in wanted.elements():
        fitting = (folder for folder in types if _type_name(host, folder) == name)
        free_type = next(
            (folder for folder in fitting if host.number(f"{folder}/available_instances")), None
        )
        if free_type is None:
            raise HostError(f"{gpu} has no room for a {name}")
        await host.set(f"{free_type}/create", str(uuid.uuid4()))


def _type_name(host: Host, folder: str) -> str:
    return (host.text(f"{folder}/name") or "").rpartition(" ")[2]


async def _main() -> None:
    check(os.environ)
    # Without the volume this is the real machine's sysfs, which the lab never writes to.
    if not os.path.samefile("/sys", "/run/gpusim/sys"):
        raise ValueError("the host's /sys is not mounted")
    config = Path(os.environ["CONFIG_FILE"]).read_text()
    async with Api.connect() as api:
        await serve(LocalHost(Path("/")), api, os.environ, config)


if __name__ == "__main__":
    service.run(_main(), "info")
