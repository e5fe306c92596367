"""How a vendor describes one of its config formats, and how a ConfigMap in that format is read.

A vendor's own operator lets a node's label choose one of the named configs in a ConfigMap, and
reports the result in a state label. gpusteward does the same for each format in the manifests.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.desired_config import DesiredConfig, VendorRequest, VgpuRequest
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import CONTAINER, Mode
from gpusteward.api.vendor_settings import VendorConfig
from gpusteward.config import values, vendor_files
from gpusteward.config.errors import ConfigError, InvalidConfig

Data = Mapping[str, str]  # a ConfigMap's
# A file's configs by name, each parsed or an InvalidConfig; and the host's services that it names.
ParsedFile = tuple[Mapping[str, Any], tuple[str, ...]]


class ConfigEvent(NamedTuple):
    """An event on the Node, as the vendor's own manager would record it."""

    warning: bool
    reason: str
    message: str  # it is never cut, so it may be JSON


class ConfigEventSource(Protocol):
    """Makes a vendor's events about one node's config. The controller keeps one for each node."""

    def observe_request(self, desired: DesiredConfig, earlier: AgentReport | None) -> None:
        """Learn of the stored request. `earlier` is the report, unless it answers this spec."""

    def events(
        self, desired: DesiredConfig, report: AgentReport, old_state: str | None, state: str
    ) -> list[ConfigEvent]:
        """Return the new events, once the state label has been written."""


@dataclass(frozen=True)
class StateLabel:
    """The label in which a vendor's manager says how far a node has come with its config."""

    key: str
    # Its values where they differ from pending, success and failed. Empty: there is no label.
    spelling: Mapping[str, str] = field(default_factory=dict)
    rebooting: str = ""  # in place of pending, while the node reboots
    off_config: str = ""  # a config that asks for nothing, and so cannot fail for want of a GPU
    events: Callable[[], ConfigEventSource] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ConfigFormat:
    """One vendor's format of named configs."""

    vendor: str
    kind: str  # what messages call its configs, as in "<kind> config"
    mode: Mode = CONTAINER  # of the GPUs that it configures
    field: str  # of DesiredConfig, which holds the request

    label: str  # names a node's config
    state_label: StateLabel | None = None
    setting: str  # the path in the policy of the ConfigMap's name and the default config
    chosen: Callable[[PolicySpec], VendorConfig]  # reads that setting
    usual_config_map: str = ""  # used if it exists and the policy names none
    usual_config: str = ""  # used if there is a ConfigMap and nothing names a config

    key: str  # of the file in the ConfigMap. Empty: each key is one config
    sections: tuple[str, ...]  # at the top of a file, by which it is recognized
    versioned: bool = True  # a file says `version: v1`
    sections_are_optional: bool = False  # so a file with only a version is in this format
    parse: Callable[[str, str], ParsedFile]  # takes a file's text and key; raises ConfigError
    # Returns the DesiredConfig with the chosen config in it, and notes for the node's spec.
    apply: Callable[[DesiredConfig, "ConfigChoice"], tuple[DesiredConfig, Sequence[str]]]

    def config_map(self, policy: PolicySpec | None) -> str:
        """Return the name of the ConfigMap to read, if any."""
        return (self.chosen(policy).name or self.usual_config_map) if policy else ""

    def request(self, desired: DesiredConfig) -> VendorRequest | VgpuRequest:
        request: VendorRequest | VgpuRequest = getattr(desired, self.field)
        return request


@dataclass(frozen=True)
class Source:
    """The configs of one ConfigMap or file."""

    title: str
    configs: Mapping[str, Any] = field(default_factory=dict)  # each parsed, or an InvalidConfig
    services: tuple[str, ...] = ()
    problem: str = ""  # why none of them can be used
    missing: bool = False

    def find(self, name: str) -> Any:
        """Return a config, or None. Another letter case will do, if only one can be meant."""
        if name in self.configs:
            return self.configs[name]
        alike = [other for other in self.configs if other.lower() == name.lower()]
        return self.configs[alike[0]] if len(alike) == 1 else None

    def flaws(self) -> Iterator[str]:
        """Yield the message of every error in the source."""
        yield from filter(None, [self.problem])
        for config in self.configs.values():
            if isinstance(config, InvalidConfig):
                yield config.message


Sources = Mapping[ConfigFormat, Source]


@dataclass(frozen=True)
class ConfigChoice:
    """The config of one format that a node is to have."""

    format: ConfigFormat
    name: str  # empty: none
    labelled: bool  # the node's label names it, not the policy's default
    source: Source | None

    def find(self) -> Any:
        """Return the config, an InvalidConfig, or None if the source has no such name."""
        if self.source and self.source.problem:
            return InvalidConfig(self.source.problem)
        return self.source.find(self.name) if self.source else None

    def not_found(self, built_in: Collection[str] = ()) -> InvalidConfig:
        """Return the error for a name that is neither in the source nor built in."""
        setting = f"the policy's {self.format.setting}"
        origin = self.format.label if self.labelled else f"{setting}.default"
        if self.source:
            kind, valid = f"config in {self.source.title}", [*self.source.configs, *built_in]
        else:
            kind, valid = f"config, as {setting}.name names no ConfigMap", [*built_in]
        return InvalidConfig(unknown_name(origin, self.name, kind, valid))


def unknown_name(origin: str, name: str, kind: str, valid: Collection[str]) -> str:
    """Say that a label or setting names nothing. Close names come first, as messages are cut."""
    close = values.close_matches(name, tuple(valid))
    choices = ", ".join([*close, *sorted(set(valid) - set(close))]) or "none exists yet"
    return f"{origin} is {name}, and there is no such {kind}; valid: {choices}"


def read(format: ConfigFormat, title: str, data: Data) -> Source:
    """Parse a ConfigMap's data. Errors are returned as part of the Source."""
    return _read(format, title, tuple(sorted(data.items())))


# The controller reads its ConfigMaps again at any object's change, and few are a change to these.
@functools.lru_cache(maxsize=8)
def _read(format: ConfigFormat, title: str, items: tuple[tuple[str, str], ...]) -> Source:
    configs: dict[str, Any] = {}
    if not format.key:
        for key, text in items:
            try:
                configs |= format.parse(text, key)[0]
            except ConfigError as error:
                configs[key] = InvalidConfig(f"{_location(title, key)}: {error}")
        return Source(title, configs)
    where, data = title, dict(items)
    try:
        key = vendor_files.file_key(data, format.key)
        where = _location(title, key)
        parsed, services = format.parse(data[key], key)
    except ConfigError as error:
        return Source(title, problem=f"{where}: {error}")
    for name, config in parsed.items():
        invalid = isinstance(config, InvalidConfig)
        configs[name] = InvalidConfig(f"{where}: {config.message}") if invalid else config
    return Source(title, configs, services)


def _location(title: str, key: str) -> str:
    return f"{title}, key {key}" if title.startswith("ConfigMap ") else title
