"""Parses the settings of NVIDIA's device plugin that are not about sharing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gpusteward.api.layouts import AllocationPolicy, NamingStrategy
from gpusteward.config import values

_MIG_STRATEGIES: tuple[NamingStrategy, ...] = ("none", "single", "mixed")
_ALLOCATION_POLICIES: Mapping[str, AllocationPolicy] = {
    "distributed": "balanced",
    "packed": "packed",
}
_LIST_STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
_DISCOVERY_STRATEGIES = ("auto", "nvml", "tegra")


class Flags(NamedTuple):
    """The settings that take effect here, and a note on each that does not."""

    naming: NamingStrategy | None = None
    allocation: AllocationPolicy | None = None
    notes: tuple[str, ...] = ()


def _anything(given: Any, path: str) -> Any:
    return given


def _text(given: Any, path: str) -> str:
    return values.matching(given, path, ".*", "text")[0]


def _list_strategies(given: Any, path: str) -> str:
    listed = given if isinstance(given, list) else str(given).split(",")
    return ",".join(values.choice(item, path, _LIST_STRATEGIES) for item in listed)


class _IgnoredSetting(NamedTuple):
    """A setting that is checked, but has no effect here."""

    read: Callable[[Any, str], Any]
    harmless: tuple[Any, ...] = ()  # the values that ask for nothing but what happens anyway
    reason: str = ""  # why it has no effect; empty if nobody would notice


_INJECTION = "the policy's nvidia.injection decides how containers get GPUs"
_ROOT = "the policy's hostPaths say where the driver is"
_GPU_ONLY = "containers get the GPUs' own devices only"
_NAMES = "the policy's resourceNames give models their own names"
_LABELS = "labels go straight to the Node, and follow the hardware"
_IGNORED: Mapping[str, Mapping[str, _IgnoredSetting]] = {
    "flags": {
        "failOnInitError": _IgnoredSetting(values.flag),
        "useNodeFeatureAPI": _IgnoredSetting(values.flag),
        "nvidiaDriverRoot": _IgnoredSetting(_text, ("", "/"), _ROOT),
        "nvidiaDevRoot": _IgnoredSetting(_text, ("", "/"), _ROOT),
        "mpsRoot": _IgnoredSetting(_text, ("",), "the MPS operand has a folder of its own"),
        "gdsEnabled": _IgnoredSetting(values.flag, (False,), _GPU_ONLY),
        "mofedEnabled": _IgnoredSetting(values.flag, (False,), _GPU_ONLY),
        "gdrcopyEnabled": _IgnoredSetting(values.flag, (False,), _GPU_ONLY),
        "deviceDiscoveryStrategy": _IgnoredSetting(
            lambda given, path: values.choice(given, path, _DISCOVERY_STRATEGIES),
            ("auto", "nvml"),
            "GPUs are found on the PCI bus",
        ),
    },
    "flags.plugin": {
        "passDeviceSpecs": _IgnoredSetting(values.flag, (False,), _INJECTION),
        "deviceListStrategy": _IgnoredSetting(_list_strategies, (), _INJECTION),
        "deviceIDStrategy": _IgnoredSetting(
            lambda given, path: values.choice(given, path, ("uuid", "index")),
            ("uuid",),
            "devices go by their UUIDs",
        ),
        "cdiAnnotationPrefix": _IgnoredSetting(_text, ("", "cdi.k8s.io/"), _INJECTION),
        "nvidiaCTKPath": _IgnoredSetting(_text, ("", "/usr/bin/nvidia-ctk"), _INJECTION),
        "containerDriverRoot": _IgnoredSetting(_text),
    },
    "flags.gfd": {
        "oneshot": _IgnoredSetting(values.flag, (False,), _LABELS),
        "noTimestamp": _IgnoredSetting(values.flag, (True,), "there is no gfd.timestamp label"),
        "sleepInterval": _IgnoredSetting(_text),
        "outputFile": _IgnoredSetting(_text, ("",), _LABELS),
        "machineTypeFile": _IgnoredSetting(
            _text, ("", "/sys/class/dmi/id/product_name"), "the machine's type is read from DMI"
        ),
    },
    "resources": {
        "gpus": _IgnoredSetting(_anything, ([],), _NAMES),
        "mig": _IgnoredSetting(_anything, ([],), "a GPUProfile's resourceName renames instances"),
    },
    "imex": {
        "channelIDs": _IgnoredSetting(_anything, ([],), _GPU_ONLY),
        "required": _IgnoredSetting(values.flag, (False,), _GPU_ONLY),
    },
}
SECTIONS = ("flags", "resources", "imex")


def read(root: Mapping[str, Any]) -> Flags:
    """Read the `SECTIONS` of a config. Raises ConfigError."""
    flags = _section(root, "flags", "migStrategy", "plugin", "gfd")
    plugin = _section(flags, "flags.plugin", "sharedDevicesAllocationPolicy")
    sections = {
        "flags": flags,
        "flags.plugin": plugin,
        "flags.gfd": _section(flags, "flags.gfd"),
        "resources": _section(root, "resources"),
        "imex": _section(root, "imex"),
    }
    naming, allocation = None, None
    if "migStrategy" in flags:
        naming = values.choice(flags["migStrategy"], "flags.migStrategy", _MIG_STRATEGIES)
    if (key := "sharedDevicesAllocationPolicy") in plugin:
        allocation = _ALLOCATION_POLICIES[
            values.choice(plugin[key], f"flags.plugin.{key}", _ALLOCATION_POLICIES)
        ]
    return Flags(naming, allocation, tuple(_notes(sections)))


def _section(parent: Mapping[str, Any], path: str, *used: str) -> dict[str, Any]:
    """Return a section without its nulls, which people copy from the plugin's log."""
    given = parent.get(path.rpartition(".")[2])
    section = values.fields({} if given is None else given, path, (), [*used, *_IGNORED[path]])
    return {key: value for key, value in section.items() if value is not None}


def _notes(sections: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for path, section in sections.items():
        for key, setting in _IGNORED[path].items():
            if key in section:
                value = setting.read(section[key], f"{path}.{key}")
                if setting.reason and value not in setting.harmless:
                    yield f"{path}.{key} has no effect: {setting.reason}"
