"""Builds a simulated node that is like the machine in a snapshot, and says where it is not."""

import asyncio
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpusteward.agent.model import Gpu
from gpusteward.agent.standalone import discover
from gpusteward.api.profile import VGPU
from gpusteward.host.base import Host
from gpusteward.host.vfio import is_vfio
from gpusteward.snapshot.format import SnapshotError, load
from gpusteward.snapshot.replay import replay_context
from gpusteward_lab.hardware.models import AmdModel, Model, NvidiaModel, catalogue
from gpusteward_lab.hardware.spec import MAX_GPUS, MachineSpec, Place, SpecError, parse_node

_INTEGRATED = "0000:00:02.0"


def node_from_snapshot(name: str, file: Path) -> tuple[MachineSpec, list[str]]:
    """Return a node like the snapshot's machine, and how it differs. Raises SpecError."""
    try:
        context = replay_context(load(file))
    except SnapshotError as error:
        raise SpecError(str(error)) from error
    functions = asyncio.run(discover(context)).gpus
    gpus = sorted(
        (gpu for gpu in functions if not gpu.function.virtual), key=lambda gpu: gpu.address
    )
    if len(gpus) > MAX_GPUS:
        raise SpecError(f"{file} has {len(gpus)} GPUs, and a node holds up to {MAX_GPUS}")
    models = [_nearest_model(gpu) for gpu in gpus]
    runs = itertools.groupby(model.name for model in models)
    terms = (f"{model}:{len(list(same))}" for model, same in runs)
    plain = parse_node(f"{name}={'+'.join(terms) or 'none'}")
    places = [_place(gpu, model) for gpu, model in zip(gpus, models, strict=True)]
    versions = (gpu.driver_version for gpu in gpus if gpu.vendor.name == "nvidia")
    spec = dataclasses.replace(
        plain,
        models=tuple(map(_adapted_model, gpus, models)),
        places=tuple(places),
        driver=_host_driver(gpus),
        nvidia_version=next(filter(re.compile(r"[0-9.]{3,20}").fullmatch, versions), ""),
        iommu=not gpus or any(gpu.pci.iommu_group is not None for gpu in gpus),
        vfio=frozenset(n for n, gpu in enumerate(gpus) if is_vfio(gpu.function.driver)),
        **_os_fields(context.host),  # type: ignore[arg-type]
    )
    differences = [
        f"{gpu.title} {difference}"
        for gpu, model, place in zip(gpus, models, places, strict=True)
        for difference in _differences(gpu, model, place)
    ]
    if any(gpu.installation.root != "/" for gpu in gpus):
        differences.append("NVIDIA's driver is on the host, and not in a container")
    return spec, differences


def _nearest_model(gpu: Gpu) -> Model:
    """Return the simulator's model that is most like a GPU."""
    function = gpu.function

    def distance(model: Model) -> tuple[int, ...]:
        divides = bool(getattr(model, "mig", None) or getattr(model, "compute_modes", None))
        return (
            model.device_id != function.device_id,
            model.driver != function.driver,
            model.integrated != (function.address == _INTEGRATED),
            divides != bool(gpu.mig or gpu.partition),
            abs(model.memory_mib - gpu.memory_mib),
        )

    models = (model for model in catalogue().values() if model.vendor_id == gpu.vendor.pci_id)
    return min(models, key=distance)


def _adapted_model(gpu: Gpu, model: Model) -> Model:
    """Give a model the GPU's product name, device ID and memory.

    A model with MIG keeps its own memory, since the names of its profiles depend on that.
    """
    fixed = isinstance(model, NvidiaModel) and model.mig
    return replace(
        model,
        product=gpu.model[:63] or model.product,
        device_id=gpu.function.device_id or model.device_id,
        memory_mib=model.memory_mib if fixed else gpu.memory_mib or model.memory_mib,
    )


def _place(gpu: Gpu, model: Model) -> Place:
    """Return a GPU's PCI position, with as much of its layout as the model can have."""
    function = gpu.function
    whole_route = function.route[-1:] == (gpu.address,) and function.route[0].startswith("pci")
    place = Place(
        route=function.route if whole_route else (f"pci{gpu.address[:-5]}", gpu.address),
        numa_node=-1 if function.numa_node is None else min(function.numa_node, 1),
        console=function.console,
    )
    if isinstance(model, NvidiaModel) and model.mig and gpu.mig and gpu.mig.enabled:
        # A compute instance's name ends in that of its GPU instance.
        profiles = {instance.start: instance.profile.split("c.")[-1] for instance in gpu.slices}
        instances = tuple((name, start) for start, name in sorted(profiles.items()))
        return place._replace(mig=True, instances=instances if model.mig.fits(instances) else ())
    modes = gpu.partition
    if isinstance(model, AmdModel) and modes and modes.compute in model.compute_modes:
        known = modes.memory in model.memory_modes
        return place._replace(compute=modes.compute, memory=modes.memory) if known else place
    own_vfs = gpu.driver_mode != VGPU and model.sriov and function.enabled_vfs <= model.sriov.total
    return place._replace(vfs=function.enabled_vfs if own_vfs else 0)


def _differences(gpu: Gpu, model: Model, place: Place) -> Iterator[str]:
    """Yield what the simulated GPU cannot reproduce."""
    if model.device_id != gpu.function.device_id:
        yield f"is no model that the lab knows; it behaves like the {model.name}"
    if gpu.pci.lost or (gpu.problem and gpu.problem.result == "Fault"):
        yield "is broken in the snapshot, and works here; `lab fault` breaks it"
    partition = gpu.partition and gpu.partition.compute
    if (gpu.mig and len(gpu.slices) != len(place.instances)) or (partition and not place.compute):
        yield f"cannot have its layout here: {gpu.layout}"
    if gpu.vgpus or gpu.function.enabled_vfs != place.vfs:
        yield "begins without its vGPUs or virtual functions"


def _host_driver(gpus: Sequence[Gpu]) -> str:
    """Return the virtualization driver that the machine has on its host, if any."""
    if any(gpu.driver_mode == VGPU for gpu in gpus):
        return "vgpu"
    return "gim" if any(gpu.function.driver == "gim" for gpu in gpus) else ""


def _os_fields(host: Host) -> dict[str, str]:
    """Return the spec's fields for the distribution and the kernel, where they are readable."""
    release = host.text(host.locate("/etc/os-release") or "/etc/os-release") or ""
    matches = {
        "os_id": re.search(r'(?m)^ID="?([a-z]+)"?$', release),
        "os_version": re.search(r'(?m)^VERSION_ID="?([0-9.]+)"?$', release),
        "kernel": re.fullmatch(
            r"([0-9][-+.\w]{0,63})", host.text("/proc/sys/kernel/osrelease") or ""
        ),
    }
    return {name: match[1] for name, match in matches.items() if match}
