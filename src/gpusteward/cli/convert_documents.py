"""Converts all that the user has given into one policy, with its profiles and ConfigMaps."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gpusteward.api.meta import API_VERSION
from gpusteward.api.policy import POLICY_NAME
from gpusteward.api.profile import ProfileSpec
from gpusteward.cli import convert_operands
from gpusteward.config import formats, objects
from gpusteward.config.errors import ConfigError
from gpusteward.convert import configs, pools, references
from gpusteward.convert.draft import Draft
from gpusteward.convert.inputs import Config, Inputs, Object
from gpusteward.convert.report import CARRIED, Fate, Sheet, unneeded, unsupported
from gpusteward.vendors.amd import convert as amd
from gpusteward.vendors.intel import convert as intel
from gpusteward.vendors.nvidia import convert as nvidia

Account = Mapping[Fate, Sequence[str]]


@dataclass(frozen=True)
class Conversion:
    objects: list[dict[str, Any]]
    accounts: list[tuple[str, Account]]  # of each document, by its title
    chores: list[str]


def convert(inputs: Inputs, namespace: str, *, profiles: bool = True) -> Conversion:
    """Raises ConfigError."""
    draft = Draft()
    sheets, passed_over = _read_settings(draft, inputs)
    inputs.check_some(bool(sheets) or any(each.format for each in inputs.configs))
    pools.assign(draft, alone=not inputs.values and len(draft.pools) == 1 and _no_nvidia(inputs))
    accounts: list[tuple[str, Account]] = [(each.title, each.account()) for each in sheets]

    embedded = [
        Config(name, f"ConfigMap {name}", data, formats.format_of_data(data))
        for name, data in draft.config_maps.items()
    ]
    kept = embedded + (references.adopt(draft, inputs.configs) if sheets else [])
    for each in (*embedded, *inputs.configs):
        try:
            account = _read_config(draft, each, kept=each in kept, profiles=profiles)
        except ConfigError as error:
            if each in kept or not (sheets and each.name):
                raise
            account = {unsupported(f"nothing uses it, and it is flawed: {error}"): ["all of it"]}
        accounts.append((each.title, account))
    accounts += passed_over
    if mode := draft.get("defaultMode"):
        draft.chores.append(f"Label any node whose AMD or Intel GPUs are not for the mode {mode}.")
    chores = [*draft.chores, *convert_operands.complete(draft), *convert_operands.chores(draft)]
    chores += references.chores(draft, namespace)
    # With no policy to put out, applying the result leaves the cluster's own alone.
    return Conversion(_objects(draft, namespace, policy=bool(sheets)), accounts, chores)


def _read_settings(draft: Draft, inputs: Inputs) -> tuple[list[Sheet], list[tuple[str, Account]]]:
    """Where two documents disagree the first wins, so they are read from the most specific."""
    sheets: list[Sheet] = []
    read: list[Object] = []

    @contextlib.contextmanager
    def sheet_of(title: str, document: Any) -> Iterator[Sheet]:
        sheets.append(sheet := Sheet(title, document))
        try:
            yield sheet
        except ConfigError as error:
            raise ConfigError(f"{title}: {error}") from None

    def each_of(kind: str) -> Iterator[Object]:
        for each in sorted(inputs.of_kind(kind), key=_reach):
            read.append(each)
            yield each

    for each in each_of("NVIDIADriver"):
        with sheet_of(each.title, _settings(each)) as sheet:
            nvidia.read_driver(draft, sheet.at("spec"))
    for each in each_of("ClusterPolicy"):
        if not str(each.document["apiVersion"]).startswith("nvidia.com/"):  # Kyverno has one too
            read.remove(each)
            continue
        with sheet_of(each.title, _settings(each)) as sheet:
            nvidia.read_policy(draft, sheet.at("spec"), helm=False)
    if inputs.values:
        with sheet_of(
            " + ".join(inputs.values), objects.merge_values({}, *inputs.values.values())
        ) as sheet:
            nvidia.read_policy(draft, sheet, helm=True)
    for kind, vendor in (("DeviceConfig", amd), ("GpuDevicePlugin", intel)):
        for each in each_of(kind):
            with sheet_of(each.title, _settings(each)) as sheet:
                vendor.read(draft, sheet.at("spec"), each.name)
    owned = any(inputs.of_kind("GpuDevicePlugin"))
    for each in inputs.of_kind("DaemonSet"):
        owners = str(each.document["metadata"].get("ownerReferences"))
        if not (owned and "GpuDevicePlugin" in owners) and (
            plugin := intel.plugin_of(each.document)
        ):
            read.append(each)
            with (
                sheet_of(each.title, _settings(each)) as whole,
                sheet_of(f"The flags of {each.title}", intel.flags_of(plugin)) as flags,
            ):
                intel.read_daemon_set(draft, whole, flags, each.name)
    unread = unsupported("convert reads no settings from it")
    return sheets, [(e.title, {unread: ["all of it"]}) for e in inputs.objects if e not in read]


def _settings(found: Object) -> dict[str, Any]:
    """Leave out what only names the object, and what the server has written."""
    told = ("apiVersion", "kind", "metadata", "status")
    return {key: each for key, each in found.document.items() if key not in told}


def _no_nvidia(inputs: Inputs) -> bool:
    return not any(each.kind in ("ClusterPolicy", "NVIDIADriver") for each in inputs.objects)


def _read_config(draft: Draft, config: Config, *, kept: bool, profiles: bool) -> Account:
    if config.format is None:
        fate = CARRIED if kept else unneeded("the policy does not name it")
        return {fate: list(config.data) or ["data"]}
    source = formats.read(config.format, config.title, config.data)
    if flaw := next(source.flaws(), None):
        raise ConfigError(flaw)
    return configs.read(draft, config.format, source, kept=kept, profiles=profiles)


def _reach(found: Object) -> tuple[bool, ...]:
    """Sorts first the object that is for the nodes that no other selects."""
    spec = found.document.get("spec")
    spec = spec if isinstance(spec, dict) else {}
    return not spec.get("default"), found.name != "default", bool(spec.get("nodeSelector"))


def _objects(draft: Draft, namespace: str, *, policy: bool) -> list[dict[str, Any]]:
    """In the order in which they can be applied: the policy names the others."""

    def ours(kind: str, name: str, spec: Any) -> dict[str, Any]:
        return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}

    config_maps = (
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": namespace},
        }
        | {"data": dict(data)}
        for name, data in draft.config_maps.items()
    )
    profiles = (
        ours(
            "GPUProfile", name, msgspec.json.decode(msgspec.json.encode(ProfileSpec(tuple(rules))))
        )
        for name, rules in draft.profiles.items()
    )
    return [*config_maps, *profiles, *[ours("GPUPolicy", POLICY_NAME, draft.policy())] * policy]
