"""Revisions as sets of settings, so that two can be compared and one held back. No I/O."""

import functools
import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import NODEFAULT
from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.change import DesiredConfig
from gpusteward.api.node import NodeSpec
from gpusteward.api.rollout import Revision

# The digest of each setting's new value, by the setting's name. Empty: it is gone.
Changes = Mapping[str, str]

_PURPOSE, _DRIVER = "purpose.", "driver."
_PLAIN = ("checks", "resource_names", "injection", "rdma", "extras", "observe_only")
_POLICY_WIDE = ("naming", "allocation", "sriov_report", "default_allocation")
_PURPOSE_LABELS = sorted(names.REQUEST_LABELS - {names.PAUSED})
_WORDS = {
    "checks": "validation.checks",
    "resource_names": "resourceNames",
    "injection": "nvidia.injection",
    "rdma": "nvidia.rdma",
    "extras": "the settings under intel",
    "observe_only": "observeOnly",
    "purpose.mps_opt_out": "the label that turns the MPS operand off",
    "purpose.naming": "the naming strategy",
    "purpose.allocation": "the allocation policy",
    "purpose.sriov_report": "intel.sriovReport",
    "purpose.default_allocation": "allocation",
}


@dataclass(frozen=True, slots=True)
class Settings:
    """A Revision with a digest of each setting. Nodes with equal revisions share one."""

    fingerprint: str  # of the whole, with the labels that asked for it
    id: str = field(compare=False)  # of the settings alone
    revision: Revision = field(compare=False)
    digests: Changes = field(compare=False)

    def key(self, hardware: str) -> str:
        """Return what a proof is stored under. It holds only for like hardware."""
        return _key(self.id, hardware)

    def changes_from(self, before: "Settings") -> dict[str, str]:
        return {
            name: self.digests.get(name, "")
            for name in sorted(self.digests.keys() | before.digests.keys())
            if self.digests.get(name) != before.digests.get(name)
        }

    def has(self, changes: Changes) -> bool:
        return all(self.digests.get(name, "") == value for name, value in changes.items())

    def with_values_of(self, other: "Settings", settings: Collection[str]) -> "Settings":
        """Return this with some settings as `other` has them.

        The purpose is taken whole, since half of one would be a layout that nobody asked for.
        """
        ours, theirs = self.revision, other.revision
        values = {name: getattr(theirs, name) for name in _PLAIN if name in settings}
        if touches_purpose(settings):
            values |= {"purpose": theirs.purpose, "labels": theirs.labels}
        drivers = {
            name: revision
            for name in sorted(ours.drivers.keys() | theirs.drivers.keys())
            if (revision := (theirs if _DRIVER + name in settings else ours).drivers.get(name))
        }
        return settings_of(replace(ours, drivers=drivers, **values))

    def with_unlabelled_values_of(self, other: "Settings", settings: Collection[str]) -> "Settings":
        """Like `with_values_of`, for a node with other labels: only what no label chooses."""
        ours, theirs = self.revision.purpose, other.revision.purpose
        fields = [*_POLICY_WIDE, *["rules"] * (ours.profile == theirs.profile)]
        values = {name: getattr(theirs, name) for name in fields if _PURPOSE + name in settings}
        rest = [name for name in settings if not name.startswith(_PURPOSE)]
        revision = self.with_values_of(other, rest).revision
        return settings_of(replace(revision, purpose=replace(ours, **values)))

    def describe(self, changes: Collection[str]) -> str:
        """Name the settings in words, such as `GPUProfile small, validation.checks`."""
        return ", ".join(dict.fromkeys(_in_words(name, self.revision) for name in changes))


def settings_of(revision: Revision) -> Settings:
    return _settings(msgspec.json.encode(revision, order="deterministic"))


def revision_of(spec: NodeSpec, drivers: Mapping[str, str], labels: str) -> Revision:
    plain = {name: getattr(spec, name) for name in _PLAIN}
    return Revision(spec.purpose, drivers=dict(drivers), labels=labels, **plain)


def with_revision(spec: NodeSpec, revision: Revision) -> NodeSpec:
    """Return the spec with these settings. A driver that is not among them is to leave."""
    operands = tuple(
        replace(use, retired=use.name not in revision.drivers) if use.role == "Driver" else use
        for use in spec.operands
    )
    plain = {name: getattr(revision, name) for name in _PLAIN}
    return replace(spec, purpose=revision.purpose, operands=operands, **plain)


def labels_digest(labels: Mapping[str, str]) -> str:
    """Return a digest of the labels by which a node asks for settings; empty if it has none."""
    asked = {key: labels[key] for key in _PURPOSE_LABELS if labels.get(key)}
    asked |= {k: v for k, v in labels.items() if k.startswith(names.DEPLOY_PREFIX) and v != "true"}
    return digest(asked) if asked else ""


def touches_purpose(settings: Collection[str]) -> bool:
    return any(name.startswith(_PURPOSE) for name in settings)


def touches_drivers(settings: Collection[str]) -> bool:
    return any(name.startswith(_DRIVER) for name in settings)


def removes_a_driver(changes: Changes) -> bool:
    return any(name.startswith(_DRIVER) and not value for name, value in changes.items())


def digest(*values: object) -> str:
    encoded = msgspec.json.encode(_without_defaults(values), order="deterministic")
    return hashlib.sha256(encoded).hexdigest()[:12]


def _without_defaults(value: object) -> object:
    """Return plain data that is the same for equal values, and when a release adds a field.

    msgspec leaves a default out only if it is the very same object, and the API server fills
    defaults in.
    """
    if isinstance(value, msgspec.Struct):
        blank = {
            field.name: field.default_factory()
            if field.default_factory is not NODEFAULT
            else field.default
            for field in msgspec.structs.fields(value)
        }
        values = ((name, getattr(value, name)) for name in blank)
        return {name: _without_defaults(own) for name, own in values if own != blank[name]}
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    return [_without_defaults(item) for item in value] if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=1024)
def _settings(encoded: bytes) -> Settings:
    revision = msgspec.json.decode(encoded, type=Revision)
    purpose = revision.purpose
    values = {_PURPOSE + name: getattr(purpose, name) for name in DesiredConfig.__struct_fields__}
    del values[_PURPOSE + "profile_is_default"]  # or any two relabelled nodes would share a change
    values |= {name: getattr(revision, name) for name in _PLAIN}
    values |= {_DRIVER + name: value for name, value in revision.drivers.items()}
    digests = {name: digest(value) for name, value in values.items()}
    return Settings(digest(revision), digest(replace(revision, labels="")), revision, digests)


@functools.lru_cache(maxsize=4096)
def _key(id: str, hardware: str) -> str:
    return digest(id, hardware)


def _in_words(setting: str, revision: Revision) -> str:
    purpose = revision.purpose
    if setting.startswith(_DRIVER):
        name = setting.removeprefix(_DRIVER)
        return f"operand {name}" if name in revision.drivers else f"disabling operand {name}"
    configs = {
        "purpose.mig": ("MIG config", purpose.mig.config),
        "purpose.vgpu": ("vGPU config", purpose.vgpu.config),
        "purpose.partitions": ("partition config", purpose.partitions.config),
        "purpose.sharing": ("device plugin config", purpose.sharing.config),
        "purpose.mode": ("mode", purpose.mode),
        "purpose.vendor_modes": ("mode", ", ".join(purpose.vendor_modes.values())),
    }
    kind, value = configs.get(setting, ("GPUProfile", purpose.profile))
    return _WORDS.get(setting) or (f"{kind} {value}" if value else f"no {kind}")
