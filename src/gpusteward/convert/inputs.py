"""Tells what each document of a file is."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from gpusteward.config import formats, objects, values
from gpusteward.config.documents import parse
from gpusteward.config.errors import ConfigError

_VALUES = frozenset(
    [
        "driver",
        "toolkit",
        "devicePlugin",
        "dcgm",
        "dcgmExporter",
        "gfd",
        "mig",
        "migManager",
        "operator",
        "validator",
        "cdi",
        "nfd",
        "daemonsets",
        "hostPaths",
        "sandboxWorkloads",
        "sandboxDevicePlugin",
        "vgpuManager",
        "vgpuDeviceManager",
        "psa",
        "gds",
        "vfioManager",
        "gdrcopy",
        "platform",
        "nodeStatusExporter",
        "node-feature-discovery",
    ]
)
_HEADINGS = {"USER-SUPPLIED VALUES", "COMPUTED VALUES"}  # as `helm get values` prints them
_NO_VALUES = re.compile(rb"\A(USER-SUPPLIED VALUES):\s+null")
_OF_THE_PLUGINS_CHART = {"config", "migStrategy", "deviceListStrategy", "runtimeClassName"}
_KNOWN = (
    "NVIDIA's ClusterPolicy, NVIDIADriver or Helm values, AMD's DeviceConfig, Intel's "
    "GpuDevicePlugin or its DaemonSet, or a MIG, vGPU, sharing or partition config"
)


class Object(NamedTuple):
    kind: str
    name: str
    document: dict[str, Any]

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"


class Config(NamedTuple):
    """A ConfigMap, or a file that could be in one."""

    name: str  # empty for a file
    title: str
    data: Mapping[str, str]
    format: formats.Format | None


@dataclass
class Inputs:
    objects: list[Object] = field(default_factory=list)
    values: dict[str, dict[str, Any]] = field(default_factory=dict)  # by file, in order
    configs: list[Config] = field(default_factory=list)

    def add(self, content: bytes, file: str) -> None:
        """Raises ConfigError."""
        content = _NO_VALUES.sub(rb"\1: {}", content)
        listed = (objects.list_items(each) for each in parse(content, objects.MAX_FILE_BYTES))
        documents = [each for group in listed for each in group]
        if not documents:
            raise ConfigError(f"it holds nothing; give {_KNOWN}")
        bare: dict[formats.Format, list[Any]] = {}
        for place, each in enumerate(documents, 1):
            if _is_values(each) and each.keys() & _OF_THE_PLUGINS_CHART:
                raise ConfigError(
                    "these are values of the device plugin's chart: give its ConfigMap"
                )
            if _is_values(each):
                self.values[file] = objects.merge_values(self.values.get(file, {}), each)
            elif format := formats.format_of(each):
                bare.setdefault(format, []).append(each)
            elif objects.is_bare(each):
                raise ConfigError(f"document {place} is none of these: {_KNOWN}")
            else:
                self._add_object(Object(*objects.kind_and_name(each, f"object {place}"), each))
        for format, found in bare.items():
            stem = "config" if file == "standard input" else PurePath(file).stem.replace(" ", "-")
            text = "\n".join(json.dumps(each, indent=2) for each in found) + "\n"
            self.configs.append(Config("", file, {format.key or stem: text}, format))

    def of_kind(self, kind: str) -> Iterator[Object]:
        return (each for each in self.objects if each.kind == kind)

    def check_some(self, useful: bool) -> None:
        if not useful:
            titles = [each.title for each in self.objects] + [each.title for each in self.configs]
            found = ", ".join(titles[:3])
            raise ConfigError(f"found nothing to convert, only {found}; give {_KNOWN}")

    def _add_object(self, found: Object) -> None:
        if found.kind != "ConfigMap":
            self.objects += [found] * (found not in self.objects)
            return
        data = found.document.get("data") or {}
        if not (isinstance(data, dict) and all(isinstance(each, str) for each in data.values())):
            raise values.invalid(f"{found.title}: data", data, "a map of texts")
        if any(each.name == found.name and each.data != data for each in self.configs):
            raise ConfigError(f"{found.title} is given twice, with different data")
        config = Config(found.name, found.title, data, formats.format_of_data(data))
        self.configs += [config] * (config not in self.configs)


def _is_values(document: Any) -> bool:
    known = isinstance(document, dict) and document.keys() & (_VALUES | _HEADINGS)
    return bool(known) and "kind" not in document
