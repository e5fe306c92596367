"""The settings of NVIDIA's device plugin that are not about sharing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gpusteward.api.layout import Naming, Packing
from gpusteward.config import values

_STRATEGIES: tuple[Naming, ...] = ("none", "single", "mixed")
_POLICIES: Mapping[str, Packing] = {"distributed": "balanced", "packed": "packed"}
_LISTS = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
_DISCOVERY = ("auto", "nvml", "tegra")


class Flags(NamedTuple):
    naming: Naming | None = None
    allocation: Packing | None = None
    notes: tuple[str, ...] = ()


def _anything(given: Any, path: str) -> Any:
    return given


def _word(given: Any, path: str) -> str:
    return values.matching(given, path, ".*", "text")[0]


def _list_strategies(given: Any, path: str) -> str:
    listed = given if isinstance(given, list) else str(given).split(",")
    return ",".join(values.choice(each, path, _LISTS) for each in listed)


class _Unneeded(NamedTuple):
    read: Callable[[Any, str], Any]
    idle: tuple[Any, ...] = ()  # the values that ask for nothing but what happens anyway
    instead: str = ""  # empty if no value would show


_INJECTION = "the policy's nvidia.injection decides how containers get GPUs"
_ROOT = "the policy's hostPaths say where the driver is"
_GPU_ONLY = "containers get the GPUs' own devices only"
_NAMES = "the policy's resourceNames give models their own names"
_LABELS = "labels go straight to the Node, and follow the hardware"
_UNNEEDED: Mapping[str, Mapping[str, _Unneeded]] = {
    "flags": {
        "failOnInitError": _Unneeded(values.flag),
        "useNodeFeatureAPI": _Unneeded(values.flag),
        "nvidiaDriverRoot": _Unneeded(_word, ("", "/"), _ROOT),
        "nvidiaDevRoot": _Unneeded(_word, ("", "/"), _ROOT),
        "mpsRoot": _Unneeded(_word, ("",), "the MPS operand has a folder of its own"),
        "gdsEnabled": _Unneeded(values.flag, (False,), _GPU_ONLY),
        "mofedEnabled": _Unneeded(values.flag, (False,), _GPU_ONLY),
        "gdrcopyEnabled": _Unneeded(values.flag, (False,), _GPU_ONLY),
        "deviceDiscoveryStrategy": _Unneeded(
            lambda given, path: values.choice(given, path, _DISCOVERY),
            ("auto", "nvml"),
            "GPUs are found on the PCI bus",
        ),
    },
    "flags.plugin": {
        "passDeviceSpecs": _Unneeded(values.flag, (False,), _INJECTION),
        "deviceListStrategy": _Unneeded(_list_strategies, (), _INJECTION),
        "deviceIDStrategy": _Unneeded(
            lambda given, path: values.choice(given, path, ("uuid", "index")),
            ("uuid",),
            "devices go by their UUIDs",
        ),
        "cdiAnnotationPrefix": _Unneeded(_word, ("", "cdi.k8s.io/"), _INJECTION),
        "nvidiaCTKPath": _Unneeded(_word, ("", "/usr/bin/nvidia-ctk"), _INJECTION),
        "containerDriverRoot": _Unneeded(_word),
    },
    "flags.gfd": {
        "oneshot": _Unneeded(values.flag, (False,), _LABELS),
        "noTimestamp": _Unneeded(values.flag, (True,), "there is no gfd.timestamp label"),
        "sleepInterval": _Unneeded(_word),
        "outputFile": _Unneeded(_word, ("",), _LABELS),
        "machineTypeFile": _Unneeded(
            _word, ("", "/sys/class/dmi/id/product_name"), "the machine's type is read from DMI"
        ),
    },
    "resources": {
        "gpus": _Unneeded(_anything, ([],), _NAMES),
        "mig": _Unneeded(_anything, ([],), "a GPUProfile's resourceName renames instances"),
    },
    "imex": {
        "channelIDs": _Unneeded(_anything, ([],), _GPU_ONLY),
        "required": _Unneeded(values.flag, (False,), _GPU_ONLY),
    },
}
SECTIONS = ("flags", "resources", "imex")


def read(top: Mapping[str, Any]) -> Flags:
    flags = _section(top, "flags", "migStrategy", "plugin", "gfd")
    plugin = _section(flags, "flags.plugin", "sharedDevicesAllocationPolicy")
    sections = {
        "flags": flags,
        "flags.plugin": plugin,
        "flags.gfd": _section(flags, "flags.gfd"),
        "resources": _section(top, "resources"),
        "imex": _section(top, "imex"),
    }
    naming, allocation = None, None
    if "migStrategy" in flags:
        naming = values.choice(flags["migStrategy"], "flags.migStrategy", _STRATEGIES)
    if (key := "sharedDevicesAllocationPolicy") in plugin:
        allocation = _POLICIES[values.choice(plugin[key], f"flags.plugin.{key}", _POLICIES)]
    return Flags(naming, allocation, tuple(_notes(sections)))


def _section(parent: Mapping[str, Any], path: str, *used: str) -> dict[str, Any]:
    """The plugin logs its config with null for all that is not set, and people copy that."""
    given = parent.get(path.rpartition(".")[2])
    section = values.fields({} if given is None else given, path, (), [*used, *_UNNEEDED[path]])
    return {key: value for key, value in section.items() if value is not None}


def _notes(sections: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for path, section in sections.items():
        for key, unneeded in _UNNEEDED[path].items():
            if key in section:
                value = unneeded.read(section[key], f"{path}.{key}")
                if unneeded.instead and value not in unneeded.idle:
                    yield f"{path}.{key} has no effect: {unneeded.instead}"
