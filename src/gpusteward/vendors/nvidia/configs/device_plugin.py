"""Parses one config of NVIDIA's device plugin. A ConfigMap has one under each key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpusteward.api.desired_config import SharedResource
from gpusteward.api.layouts import SharingStrategy
from gpusteward.api.profile import MAX_REPLICAS, Rule, Selector
from gpusteward.config import values, vendor_files
from gpusteward.config.errors import ConfigError
from gpusteward.config.values import MAX_INDEX, MAX_RULES, MAX_SELECTED
from gpusteward.vendors.nvidia.configs import mig_parted, plugin_flags

WHOLE_GPU, MIG_PREFIX = "nvidia.com/gpu", "nvidia.com/mig-"

_STRATEGIES: Mapping[str, SharingStrategy] = {"timeSlicing": "time-slicing", "mps": "mps"}
_UUID = r"GPU-([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})"


class Config(NamedTuple):
    """How a config shares resources, and its other settings."""

    resources: tuple[SharedResource, ...] = ()
    settings: plugin_flags.Flags = plugin_flags.Flags()


def load(text: str, key: str = "") -> Config:
    """Parse a config, or if the text is a whole ConfigMap the one at `key`. Raises ConfigError."""
    documents = vendor_files.documents(text, key)
    if len(documents) > 1:
        raise ConfigError(f"it holds {len(documents)} documents; give each a key of its own")
    root = values.fields(
        documents[0] if documents else {}, "", (), ("version", "sharing", *plugin_flags.SECTIONS)
    )
    values.choice(root.get("version", "v1"), "version", ["v1"])
    given = root.get("sharing")
    sharing = values.fields({} if given is None else given, "sharing", (), _STRATEGIES)
    resources: list[tuple[SharedResource, str]] = []
    for name, section in sharing.items():
        if section not in (None, {}):
            for shared, path in _shared_resources(section, f"sharing.{name}", _STRATEGIES[name]):
                _check_no_overlap(shared, path, resources)
                resources.append((shared, path))
    return Config(tuple(shared for shared, _ in resources), plugin_flags.read(root))


def _shared_resources(
    given: Any, path: str, strategy: SharingStrategy
) -> Iterator[tuple[SharedResource, str]]:
    rename_key, fail_key = "renameByDefault", "failRequestsGreaterThanOne"
    section = values.fields(given, path, ["resources"], (rename_key, fail_key))
    rename = values.flag(section.get(rename_key, False), f"{path}.{rename_key}")
    only_one = values.flag(section.get(fail_key, strategy == "mps"), f"{path}.{fail_key}")
    listed = values.items(section["resources"], f"{path}.resources", 1, MAX_RULES, "resources")
    for item, item_path in listed:
        entry = values.fields(item, item_path, ("name", "replicas"), ("rename", "devices"))
        resource = _shareable_resource(entry["name"], f"{item_path}.name")
        new_name = entry.get("rename") or (f"{resource}.shared" if rename else "")
        for selector in _selectors(entry.get("devices", "all"), f"{item_path}.devices", resource):
            rule = Rule(
                selector,
                replicas=values.number(entry["replicas"], f"{item_path}.replicas", 2, MAX_REPLICAS),
                sharing=strategy,
                resource_name=new_name and _resource_name(new_name, f"{item_path}.rename"),
                fail_requests_greater_than_one=only_one,
            )
            yield SharedResource(resource, rule), item_path


def _shareable_resource(given: Any, path: str) -> str:
    """Return a resource name that devices can have. Any other would silently share nothing."""
    name = _resource_name(given, path).lower()
    if name != WHOLE_GPU and not mig_parted.is_resource(name):
        spellings = [WHOLE_GPU, *filter(mig_parted.is_resource, [name.replace("/", "/mig-")])]
        raise values.invalid(path, name, f"{WHOLE_GPU} or {MIG_PREFIX}<profile>", spellings)
    return name


def _resource_name(given: Any, path: str) -> str:
    # Not at the top: those names come from the manifests, and NVIDIA's imports this module.
    from gpusteward.vendors.names import is_gpu_resource

    valid = f"a resource's name, such as {WHOLE_GPU} or {MIG_PREFIX}1g.10gb"
    name = values.matching(given, path, ".+", valid)[0]
    name = name if "/" in name else f"nvidia.com/{name}"
    if not is_gpu_resource(name):
        spellings = filter(is_gpu_resource, [WHOLE_GPU, name.lower().replace("+", ".")])
        raise values.invalid(path, given, valid, list(spellings))
    return name


def _selectors(given: Any, path: str, resource: str) -> list[Selector]:
    """Read `devices`: all, the first so many GPUs, or a list of indexes and UUIDs."""
    if values.as_choice(given, ["all"]):
        return [Selector("nvidia")]
    if values.as_number(given) is not None and not resource.startswith(MIG_PREFIX):
        return [Selector("nvidia", tuple(range(values.number(given, path, 1, MAX_SELECTED))))]
    if not isinstance(given, list):
        raise values.invalid(path, given, "all, a number of whole GPUs, or a list of GPUs")
    indexes, uuids = [], []
    for item, item_path in values.items(given, path, 1, MAX_SELECTED, "GPUs"):
        if values.as_number(item) is not None:
            indexes.append(values.number(item, item_path, 0, MAX_INDEX))
        else:
            valid = "a GPU's index or UUID (MIG instances are chosen by their resource's name)"
            uuids.append(f"GPU-{values.matching(item, item_path, _UUID, valid)[1].lower()}")
    values.check_distinct([*indexes, *uuids], path)
    # A selector with both would choose only the GPUs that meet both.
    both = Selector("nvidia", tuple(sorted(indexes))), Selector("nvidia", uuid=tuple(uuids))
    return [selector for selector in both if selector.index or selector.uuid]


def _check_no_overlap(
    new: SharedResource, path: str, earlier: Sequence[tuple[SharedResource, str]]
) -> None:
    """Refuse an entry whose GPUs an earlier one shares, unless it is for all that are left."""
    new_gpus = {*new.rule.select.index, *new.rule.select.uuid}
    for old, item_path in earlier:
        old_gpus = {*old.rule.select.index, *old.rule.select.uuid}
        if old.resource == new.resource and (not old_gpus or new_gpus & old_gpus):
            raise ConfigError(
                f"{path} shares {new.resource} on GPUs that {item_path} already does; "
                "give them different devices, and put an entry for all devices last"
            )
