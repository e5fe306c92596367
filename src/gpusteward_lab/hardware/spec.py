"""Parses the description of a node's hardware, such as `a=h100:8,mig=on`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpusteward_lab.hardware.driver_layouts import DEBIAN, LAYOUTS, DriverLayout
from gpusteward_lab.hardware.models import VGA, AmdModel, Model, NvidiaModel, catalogue

SYNTAX = "NAME=MODEL[:COUNT][+MODEL[:COUNT]]...[,OPTION=VALUE]..."
MAX_GPUS = 16
KERNEL_RELEASE = "6.12.0-lab"
_NO_GPU = "none"
_COPY_FILE = "copy.json"
_OPTIONS = {
    "driver": "container|vgpu|gim",
    "partition": "dpx|qpx|cpx",
    "nps": "nps1|nps2|nps4",
    "i915": "upstream",
    "kfd": "old",
    "services": "NAME[+NAME]...",
    "mig": "on|PROFILE[:COUNT][+PROFILE[:COUNT]]...",
    "persistenced": "off",
    "iommu": "off",
    "iommufd": "off",
    "group": "pairs|nic",
    "vfio": "all|INDEX[+INDEX]...",
    "vfs": "COUNT",
    "runtime": "yes",
    "os": "ID+VERSION_ID (as in ubuntu22.04)",
    "host": "|".join(LAYOUTS),
    "kernel": "RELEASE",
    "rdma": "host|container",
    "console": "gpu",
    "kubelet": "/var/lib/FOLDER",
    "containerd": "1.7",
}
_PATTERNS = {"vfio": r"all|[0-9]{1,2}(\+[0-9]{1,2})*", "vfs": "[1-9][0-9]?"}  # where not as above
_PATTERNS["services"] = r"[a-z][-a-z0-9]*(\+[a-z][-a-z0-9]*)*"
_PATTERNS["os"] = r"([a-z]+)([0-9]+(?:\.[0-9]+)*)"
_PATTERNS["kernel"] = r"[0-9][-+.0-9A-Za-z_]{0,63}"
_PATTERNS["kubelet"] = r"/var/lib(/[a-z0-9][-a-z0-9]{0,20}){1,4}"
_PATTERNS["containerd"] = r"1\.7"
_NEED_NO_GPU = ("os", "host", "kernel", "rdma", "kubelet", "containerd")
_MIG_TERM = r"[1-9]g\.[0-9]{1,3}gb(\.me|\.me\.all|\.gfx|-me)?(:[1-9])?"
_PATTERNS["mig"] = rf"on|{_MIG_TERM}(\+{_MIG_TERM})*"
_NODE_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class SpecError(ValueError):
    """A node's description is not valid."""


class Place(NamedTuple):
    """The PCI location and the layout at boot of one GPU that was copied from a real machine."""

    route: tuple[str, ...]  # its root complex, the bridges, and its own address
    numa_node: int
    console: bool
    mig: bool = False
    instances: tuple[tuple[str, int], ...] = ()  # the profile and the start of each
    compute: str = ""
    memory: str = ""
    vfs: int = 0


@dataclass(frozen=True)
class MachineSpec:
    """A machine's hardware, and how its host is set up at every boot."""

    name: str
    hardware: str  # as it was written
    models: tuple[Model, ...]  # one for each GPU
    # container: NVIDIA's driver is not on the host. vgpu: its vGPU host driver is. gim: AMD's is.
    driver: str = ""
    partition: str = ""  # AMD's compute mode at boot, if it is not the driver's own choice
    firmware_nps: str = ""  # the memory mode, under an amdgpu that cannot change it (Linux 6.12)
    upstream_i915: bool = False  # i915 is the kernel's own, and not one of Intel's builds
    mig: bool = False
    mig_layout: tuple[str, ...] = ()  # the profiles of the instances that every boot makes
    persistenced: bool = True  # whether nvidia-persistenced runs beside the compute driver
    iommu: bool = True
    iommufd: bool = True
    # pairs: GPUs 0 and 1 share an IOMMU group, and so on. nic: GPU 0 shares the network card's.
    group: str = ""
    vfio: frozenset[int] = frozenset()  # the GPUs that every boot binds to VFIO
    vfs: int = 0  # how many VFs every boot enables on each other GPU whose driver can
    old_kfd: bool = False  # a KFD process blocks the repartitioning of every GPU, not only its own
    services: tuple[str, ...] = ()  # systemd units that keep AMD's GPUs open
    runtime: bool = False  # the host has ROCm for its AMD GPUs, and Level Zero for Intel's
    os_id: str = "debian"
    os_version: str = "12"
    host: str = ""  # the cloud's system whose folders it has
    kernel: str = KERNEL_RELEASE
    rdma: str = ""  # where the network card's RDMA driver comes from: host or container
    gpu_console: bool = False  # there is no BMC, and the first card with a display is the console
    kubelet_root: str = ""  # of a full node, if it is not the usual one
    old_containerd: bool = False  # a full node runs containerd 1.7, not 2
    # Only the copy of a real machine has these. No command line can tell them, so it is stored.
    places: tuple[Place, ...] = ()  # one for each GPU
    nvidia_version: str = ""

    @property
    def driver_container(self) -> bool:
        return self.driver == "container"

    @property
    def layout(self) -> DriverLayout:
        return LAYOUTS.get(self.host, DEBIAN)


def store_copy(spec: MachineSpec, state: Path) -> None:
    """Save the spec of a copied machine in its state folder. Any other spec needs no saving."""
    if spec.places:
        state.mkdir(parents=True, exist_ok=True)
        (state / _COPY_FILE).write_bytes(msgspec.json.encode(spec))


def stored_copy(state: Path | None) -> MachineSpec | None:
    """Return the spec that `store_copy` saved, if any."""
    if state and (state / _COPY_FILE).exists():
        return msgspec.json.decode((state / _COPY_FILE).read_bytes(), type=MachineSpec)
    return None


def parse_node(text: str) -> MachineSpec:
    """Parse a description that follows SYNTAX. Raises SpecError, which says what is valid."""
    name, equals, hardware = text.partition("=")
    if not equals:
        raise SpecError(f"{text!r} does not describe a node; write {SYNTAX}")
    if not _NODE_NAME.fullmatch(name):
        raise SpecError(
            f"{name!r} is not a node name; use up to 63 lower-case letters, digits and inner dashes"
        )
    cards, *settings = hardware.split(",")
    models = _parse_models(cards)
    options = _parse_options(settings, models)
    host = options.get("host", "")
    system = re.fullmatch(_PATTERNS["os"], options.get("os", LAYOUTS.get(host, DEBIAN).os))
    return MachineSpec(
        name,
        hardware,
        models,
        driver=options.get("driver", ""),
        partition=options.get("partition", "").upper(),
        firmware_nps=options.get("nps", "").upper(),
        upstream_i915="i915" in options,
        mig="mig" in options,
        mig_layout=_parse_mig_layout(options, models),
        persistenced="persistenced" not in options,
        iommu="iommu" not in options,
        iommufd="iommufd" not in options,
        group=options.get("group", ""),
        vfio=_parse_indices(options.get("vfio", ""), len(models)),
        vfs=int(options.get("vfs", 0)),
        old_kfd="kfd" in options,
        services=tuple(options["services"].split("+")) if "services" in options else (),
        runtime="runtime" in options,
        os_id=system[1] if system else MachineSpec.os_id,
        os_version=system[2] if system else MachineSpec.os_version,
        host=host,
        kernel=options.get("kernel", KERNEL_RELEASE),
        rdma=options.get("rdma", ""),
        gpu_console="console" in options,
        kubelet_root=options.get("kubelet", ""),
        old_containerd="containerd" in options,
    )


def _parse_models(text: str) -> tuple[Model, ...]:
    if text == _NO_GPU:
        return ()
    models: list[Model] = []
    for term in text.split("+"):
        name, colon, count = term.partition(":")
        if name == _NO_GPU:
            raise SpecError(f"{_NO_GPU!r} stands alone, with no count and no other model")
        if name not in catalogue():
            valid = ", ".join([*catalogue(), _NO_GPU])
            raise SpecError(f"unknown model {name!r}; valid models: {valid}")
        if colon and not (re.fullmatch("[0-9]{1,2}", count) and 1 <= int(count) <= MAX_GPUS):
            raise SpecError(f"bad count {count!r} for {name}; valid counts: 1 to {MAX_GPUS}")
        models += [catalogue()[name]] * int(count or 1)
    if len(models) > MAX_GPUS:
        raise SpecError(f"{len(models)} GPUs do not fit; a node holds up to {MAX_GPUS}")
    if sum(model.integrated for model in models) > 1:
        raise SpecError("a node has at most one integrated GPU")
    return tuple(models)


def _parse_options(settings: list[str], models: tuple[Model, ...]) -> dict[str, str]:
    options: dict[str, str] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if key not in _OPTIONS or not re.fullmatch(_PATTERNS.get(key, _OPTIONS[key]), value):
            valid = ", ".join(f"{key}={values}" for key, values in _OPTIONS.items())
            raise SpecError(f"unknown option {setting!r}; valid options: {valid}")
        if key in options:
            raise SpecError(f"option {key!r} is given twice")
        if key not in _NEED_NO_GPU and not any(
            _option_applies(key, value, model) for model in models
        ):
            capable = [
                name for name, model in catalogue().items() if _option_applies(key, value, model)
            ]
            raise SpecError(f"{setting} needs one of these models: {', '.join(capable)}")
        options[key] = value
    _check_combination(options, models)
    return options


def _option_applies(key: str, value: str, model: Model) -> bool:
    """Return whether an option has any effect on a GPU of this model."""
    match key, value:
        case "partition", _:
            return isinstance(model, AmdModel) and value.upper() in model.compute_modes
        case "nps", _:
            return isinstance(model, AmdModel) and value.upper() in model.memory_modes
        case "i915", _:
            return model.driver == "i915"
        case "mig", _:
            return isinstance(model, NvidiaModel) and model.mig is not None
        case ("driver", "gim") | ("kfd" | "services", _):
            return isinstance(model, AmdModel)
        case "driver", "vgpu":
            return isinstance(model, NvidiaModel) and model.vgpu is not None
        case "driver" | "persistenced", _:
            return isinstance(model, NvidiaModel)
        case "console", _:
            return model.pci_class == VGA
        case "runtime", _:
            return not isinstance(model, NvidiaModel)
        case "vfs", _:
            return model.sriov is not None
    return True


def _check_combination(options: dict[str, str], models: tuple[Model, ...]) -> None:
    if "iommu" in options and (key := next((k for k in ("group", "vfio") if k in options), None)):
        raise SpecError(f"option {key!r} needs an IOMMU, so it cannot go with iommu=off")
    if options.get("group") == "pairs" and len(models) < 2:
        raise SpecError("group=pairs needs at least two GPUs")
    if options.get("driver") == "container" and options.get("host", "rhcos") != "rhcos":
        raise SpecError(f"host={options['host']} has its own driver, so no driver=container")
    if "nps" in options and "partition" in options:
        raise SpecError("with nps the driver chooses the compute mode, so partition cannot be set")
    if "vfs" not in options:
        return
    if "i915" in options:
        raise SpecError("the kernel's own i915 makes no VFs, so vfs cannot go with i915=upstream")
    capable = [model for model in models if enables_vfs(model, options.get("driver", ""))]
    if not capable:
        raise SpecError(
            "vfs needs an Intel card, AMD with driver=gim, or with driver=vgpu an NVIDIA card "
            "whose vGPUs use VFs"
        )
    for model in capable:
        assert model.sriov
        # NVIDIA's sriov-manage enables all of a card's VFs or none.
        least = model.sriov.total if isinstance(model, NvidiaModel) else 1
        if not least <= int(options["vfs"]) <= model.sriov.total:
            valid = f"1 to {model.sriov.total}" if least < model.sriov.total else least
            raise SpecError(f"bad count of VFs for {model.name}; valid counts: {valid}")


def enables_vfs(model: Model, driver: str) -> bool:
    """Return whether a GPU can have VFs on a node with this `driver` option."""
    if isinstance(model, NvidiaModel):
        return driver == "vgpu" and model.vgpu is not None and model.vgpu.interface != "mdev"
    return model.sriov is not None and (driver == "gim" or not isinstance(model, AmdModel))


def _parse_mig_layout(options: dict[str, str], models: tuple[Model, ...]) -> tuple[str, ...]:
    """Return the profile of each instance that the option `mig` asks for."""
    if (text := options.get("mig", "on")) == "on":
        return ()
    if options.get("driver") == "container":
        raise SpecError(f"mig={text} needs a driver at boot, so it cannot go with driver=container")
    terms = [term.partition(":") for term in text.split("+")]
    names = [name.replace("gb.", "gb+") for name, _, count in terms for _ in range(int(count or 1))]
    for model in models:
        if isinstance(model, NvidiaModel) and model.mig and not model.mig.arrange(names):
            valid = ", ".join(profile.name.replace("+", ".") for profile in model.mig.profiles)
            raise SpecError(f"mig={text} does not fit on {model.name}, whose profiles are {valid}")
    return tuple(names)


def _parse_indices(text: str, count: int) -> frozenset[int]:
    indices = frozenset(range(count) if text == "all" else map(int, re.findall("[0-9]+", text)))
    if any(index >= count for index in indices):
        raise SpecError(f"vfio={text} names a GPU that is not there; valid GPUs: 0 to {count - 1}")
    return indices
