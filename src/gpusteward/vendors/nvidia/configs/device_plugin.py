"""Reads one config of NVIDIA's device plugin. A ConfigMap has one under each key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpusteward.api import names
from gpusteward.api.configs import SharedResource
from gpusteward.api.layout import Strategy
from gpusteward.api.profile import MAX_REPLICAS, Rule, Selector
from gpusteward.config import values, vendor_files
from gpusteward.config.errors import ConfigError
from gpusteward.config.values import MAX_INDEX, MAX_RULES, MAX_SELECTED
from gpusteward.vendors.nvidia.configs import mig_parted, plugin_flags

WHOLE_GPU, MIG_PREFIX = "nvidia.com/gpu", "nvidia.com/mig-"

_STRATEGIES: Mapping[str, Strategy] = {"timeSlicing": "time-slicing", "mps": "mps"}
_UUID = r"GPU-([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"


class Config(NamedTuple):
    resources: tuple[SharedResource, ...] = ()
    settings: plugin_flags.Flags = plugin_flags.Flags()


def load(text: str, key: str = "") -> Config:
    """`key` is the config's name, which chooses it if the text is a whole ConfigMap."""
    documents = vendor_files.documents(text, key)
    if len(documents) > 1:
        raise ConfigError(f"it holds {len(documents)} documents; give each a key of its own")
    top = values.fields(
        documents[0] if documents else {}, "", (), ("version", "sharing", *plugin_flags.SECTIONS)
    )
    values.choice(top.get("version", "v1"), "version", ["v1"])
    given = top.get("sharing")
    sharing = values.fields({} if given is None else given, "sharing", (), _STRATEGIES)
    found: list[tuple[SharedResource, str]] = []
    for name, section in sharing.items():
        if section not in (None, {}):
            for each, path in _shared(section, f"sharing.{name}", _STRATEGIES[name]):
                _check_reachable(each, path, found)
                found.append((each, path))
    return Config(tuple(each for each, _ in found), plugin_flags.read(top))


def _shared(given: Any, path: str, strategy: Strategy) -> Iterator[tuple[SharedResource, str]]:
    rename_key, fail_key = "renameByDefault", "failRequestsGreaterThanOne"
    section = values.fields(given, path, ["resources"], (rename_key, fail_key))
    rename = values.flag(section.get(rename_key, False), f"{path}.{rename_key}")
    only_one = values.flag(section.get(fail_key, strategy == "mps"), f"{path}.{fail_key}")
    listed = values.items(section["resources"], f"{path}.resources", 1, MAX_RULES, "resources")
    for item, where in listed:
        entry = values.fields(item, where, ("name", "replicas"), ("rename", "devices"))
        resource = _shareable(entry["name"], f"{where}.name")
        new_name = entry.get("rename") or (f"{resource}.shared" if rename else "")
        for selector in _selectors(entry.get("devices", "all"), f"{where}.devices", resource):
            rule = Rule(
                selector,
                replicas=values.number(entry["replicas"], f"{where}.replicas", 2, MAX_REPLICAS),
                sharing=strategy,
                resource_name=new_name and _resource(new_name, f"{where}.rename"),
                fail_requests_greater_than_one=only_one,
            )
            yield SharedResource(resource, rule), where


def _shareable(given: Any, path: str) -> str:
    """A name that no device has would share nothing, and say nothing."""
    name = _resource(given, path).lower()
    if name != WHOLE_GPU and not mig_parted.is_resource(name):
        near = [WHOLE_GPU, *filter(mig_parted.is_resource, [name.replace("/", "/mig-")])]
        raise values.invalid(path, name, f"{WHOLE_GPU} or {MIG_PREFIX}<profile>", near)
    return name


def _resource(given: Any, path: str) -> str:
    valid = f"a resource's name, such as {WHOLE_GPU} or {MIG_PREFIX}1g.10gb"
    name = values.matching(given, path, ".+", valid)[0]
    name = name if "/" in name else f"nvidia.com/{name}"
    if not names.is_gpu_resource(name):
        near = filter(names.is_gpu_resource, [WHOLE_GPU, name.lower().replace("+", ".")])
        raise values.invalid(path, given, valid, list(near))
    return name


def _selectors(given: Any, path: str, resource: str) -> list[Selector]:
    if values.as_choice(given, ["all"]):
        return [Selector("nvidia")]
    if values.as_number(given) is not None and not resource.startswith(MIG_PREFIX):
        return [Selector("nvidia", tuple(range(values.number(given, path, 1, MAX_SELECTED))))]
    if not isinstance(given, list):
        raise values.invalid(path, given, "all, a number of whole GPUs, or a list of GPUs")
    indexes, uuids = [], []
    for each, where in values.items(given, path, 1, MAX_SELECTED, "GPUs"):
        if values.as_number(each) is not None:
            indexes.append(values.number(each, where, 0, MAX_INDEX))
        else:
            valid = "a GPU's index or UUID (MIG instances are chosen by their resource's name)"
            uuids.append(f"GPU-{values.matching(each, where, _UUID, valid)[1].lower()}")
    values.check_distinct([*indexes, *uuids], path)
    # A selector with both would choose only the GPUs that meet both.
    both = Selector("nvidia", tuple(sorted(indexes))), Selector("nvidia", uuid=tuple(uuids))
    return [each for each in both if each.index or each.uuid]


def _check_reachable(
    new: SharedResource, path: str, earlier: Sequence[tuple[SharedResource, str]]
) -> None:
    """Some GPUs and then all the rest is clear. Any other overlap may mean either entry."""
    ours = {*new.rule.select.index, *new.rule.select.uuid}
    for old, where in earlier:
        theirs = {*old.rule.select.index, *old.rule.select.uuid}
        if old.resource == new.resource and (not theirs or ours & theirs):
            raise ConfigError(
                f"{path} shares {new.resource} on GPUs that {where} already does; "
                "give them different devices, and put an entry for all devices last"
            )
