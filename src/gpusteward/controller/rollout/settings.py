"""A revision as a set of named settings, so that they can be compared and held back. No I/O."""

import functools
import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import NODEFAULT
from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.labels import DEPLOY_PREFIX, PAUSED_LABEL
from gpusteward.api.node import NodeSpec
from gpusteward.api.rollout import Revision
from gpusteward.vendors.names import REQUEST_LABELS
from gpusteward.vendors.registry import CONFIG_FORMATS, MANIFESTS

# The digest of each setting's new value, by the setting's name. Empty: it is gone.
Changes = Mapping[str, str]

# A setting's name is that of a field of Revision, of its DesiredConfig, or of a driver. The names
# are stored in halts.
_CONFIG, _DRIVER = "purpose.", "driver."
_SPEC_FIELDS = ("checks", "resource_names", "injection", "rdma", "extras", "observe_only")
# The fields of a DesiredConfig that no label chooses.
_POLICY_WIDE = ("naming", "allocation", "sriov_report", "default_allocation")
_REQUEST_LABELS = sorted(REQUEST_LABELS - {PAUSED_LABEL})
_DESCRIPTIONS = {
    "checks": "validation.checks",
    "resource_names": "resourceNames",
    "observe_only": "observeOnly",
    "purpose.naming": "the naming strategy",
    "purpose.allocation": "the allocation policy",
    "purpose.default_allocation": "allocation",
    **{name: text for vendor in MANIFESTS for name, text in vendor.setting_descriptions.items()},
}


@dataclass(frozen=True, slots=True)
class Settings:
    """A Revision with a digest of each setting. Nodes with equal revisions share the object."""

    fingerprint: str  # of the whole, with the labels that asked for it
    id: str = field(compare=False)  # of the settings alone
    revision: Revision = field(compare=False)
    digests: Changes = field(compare=False)

    def key(self, hardware: str) -> str:
        """Return the key that a proof is stored under. A proof holds only for like hardware."""
        return _key(self.id, hardware)

    def changes_from(self, before: "Settings") -> dict[str, str]:
        """Return the new digest of each setting that differs."""
        return {
            name: self.digests.get(name, "")
            for name in sorted(self.digests.keys() | before.digests.keys())
            if self.digests.get(name) != before.digests.get(name)
        }

    def has(self, changes: Changes) -> bool:
        """Whether all of these changes are in effect."""
        return all(self.digests.get(name, "") == value for name, value in changes.items())

    def with_values_of(self, other: "Settings", settings: Collection[str]) -> "Settings":
        """Return a copy with some settings as `other` has them.

        The DesiredConfig is taken whole, since half of it would be a layout that nobody asked for.
        """
        ours, theirs = self.revision, other.revision
        values = {name: getattr(theirs, name) for name in _SPEC_FIELDS if name in settings}
        if touches_purpose(settings):
            values |= {"purpose": theirs.purpose, "labels": theirs.labels}
        drivers = {
            name: revision
            for name in sorted(ours.drivers.keys() | theirs.drivers.keys())
            if (revision := (theirs if _DRIVER + name in settings else ours).drivers.get(name))
        }
        return settings_of(replace(ours, drivers=drivers, **values))

    def with_unlabelled_values_of(self, other: "Settings", settings: Collection[str]) -> "Settings":
        """Like `with_values_of`, for a node with other labels: take only what no label chooses."""
        ours, theirs = self.revision.purpose, other.revision.purpose
        fields = [*_POLICY_WIDE, *["rules"] * (ours.profile == theirs.profile)]
        values = {name: getattr(theirs, name) for name in fields if _CONFIG + name in settings}
        rest = [name for name in settings if not name.startswith(_CONFIG)]
        revision = self.with_values_of(other, rest).revision
        return settings_of(replace(revision, purpose=replace(ours, **values)))

    def describe(self, changes: Collection[str]) -> str:
        """Name the settings in words, such as `GPUProfile small, validation.checks`."""
        return ", ".join(dict.fromkeys(_describe(name, self.revision) for name in changes))


def settings_of(revision: Revision) -> Settings:
    return _settings(msgspec.json.encode(revision, order="deterministic"))


def revision_of(spec: NodeSpec, drivers: Mapping[str, str], labels: str) -> Revision:
    """Return the staged part of a spec. `labels` is a `labels_digest`."""
    plain = {name: getattr(spec, name) for name in _SPEC_FIELDS}
    return Revision(spec.purpose, drivers=dict(drivers), labels=labels, **plain)


def with_revision(spec: NodeSpec, revision: Revision) -> NodeSpec:
    """Return the spec with these settings. A driver that is not among them is to leave."""
    operands = tuple(
        replace(use, retired=use.name not in revision.drivers) if use.role == "Driver" else use
        for use in spec.operands
    )
    plain = {name: getattr(revision, name) for name in _SPEC_FIELDS}
    return replace(spec, purpose=revision.purpose, operands=operands, **plain)


def labels_digest(labels: Mapping[str, str]) -> str:
    """Return a digest of the labels by which a node asks for settings; empty if it has none."""
    asked = {key: labels[key] for key in _REQUEST_LABELS if labels.get(key)}
    asked |= {
        key: value
        for key, value in labels.items()
        if key.startswith(DEPLOY_PREFIX) and value != "true"
    }
    return digest(asked) if asked else ""


def touches_purpose(settings: Collection[str]) -> bool:
    """Whether any of these settings is in `spec.purpose`."""
    return any(name.startswith(_CONFIG) for name in settings)


def touches_drivers(settings: Collection[str]) -> bool:
    return any(name.startswith(_DRIVER) for name in settings)


def removes_a_driver(changes: Changes) -> bool:
    return any(name.startswith(_DRIVER) and not value for name, value in changes.items())


def digest(*values: object) -> str:
    """Hash values. The result is stored, and covers the attribute names of the API's models."""
    encoded = msgspec.json.encode(_without_defaults(values), order="deterministic")
    return hashlib.sha256(encoded).hexdigest()[:12]


def _without_defaults(value: object) -> object:
    """Return plain data that is the same for equal values, and when a release adds a field.

    msgspec leaves a default out only if it is the very same object, and the API server fills
    defaults in.
    """
    if isinstance(value, msgspec.Struct):
        defaults = {
            field.name: field.default_factory()
            if field.default_factory is not NODEFAULT
            else field.default
            for field in msgspec.structs.fields(value)
        }
        values = ((name, getattr(value, name)) for name in defaults)
        return {name: _without_defaults(item) for name, item in values if item != defaults[name]}
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    return [_without_defaults(item) for item in value] if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=1024)
def _settings(encoded: bytes) -> Settings:
    revision = msgspec.json.decode(encoded, type=Revision)
    purpose = revision.purpose
    values = {_CONFIG + name: getattr(purpose, name) for name in DesiredConfig.__struct_fields__}
    del values[_CONFIG + "profile_is_default"]  # or any two relabelled nodes would share a change
    values |= {name: getattr(revision, name) for name in _SPEC_FIELDS}
    values |= {_DRIVER + name: value for name, value in revision.drivers.items()}
    digests = {name: digest(value) for name, value in values.items()}
    return Settings(digest(revision), digest(replace(revision, labels="")), revision, digests)


@functools.lru_cache(maxsize=4096)
def _key(id: str, hardware: str) -> str:
    return digest(id, hardware)


def _describe(setting: str, revision: Revision) -> str:
    purpose = revision.purpose
    if setting.startswith(_DRIVER):
        name = setting.removeprefix(_DRIVER)
        return f"operand {name}" if name in revision.drivers else f"disabling operand {name}"
    choices = {
        "mode": ("mode", purpose.mode),
        "vendor_modes": ("mode", ", ".join(purpose.vendor_modes.values())),
        **{
            format.field: (f"{format.kind} config", format.request(purpose).config)
            for format in CONFIG_FORMATS
        },
    }
    kind, value = choices.get(setting.removeprefix(_CONFIG), ("GPUProfile", purpose.profile))
    return _DESCRIPTIONS.get(setting) or (f"{kind} {value}" if value else f"no {kind}")
