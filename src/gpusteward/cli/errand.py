"""What `apply` is asked to do: its files and flags, as a node's purpose. No I/O."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.change import DesiredConfig
from gpusteward.api.configs import SharingRequest
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import VGPU, Mode, Rule
from gpusteward.cli import choices
from gpusteward.cli.inputs import InputFiles
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.controller.vendor_configs import apply_vendor_configs

_NO_KUBELET = (
    "sharing and resource names are not applied: they exist only in what an agent offers a "
    "kubelet, and on a bare host processes share a GPU as they please"
)


class Errand(NamedTuple):
    purpose: DesiredConfig
    warnings: tuple[str, ...]


def errand(
    file: InputFiles, mode: Mode | None, profile: str | None, labels: Mapping[str, str]
) -> Errand:
    """Raises ConfigError."""
    if profile is None and len(file.profiles) > 1:
        raise ConfigError(f"choose one with --profile: {', '.join(file.profiles)}")
    profile = profile or next(iter(file.profiles), "")
    if not (profile or labels) and file != InputFiles():
        labels = _only_configs(file)
    sources = choices.sources_for(labels, file)
    purpose = DesiredConfig(mode, profile=profile, rules=file.profiles.get(profile, ()))
    purpose, notes = apply_vendor_configs(purpose, labels, PolicySpec(), sources)
    for request in (purpose.vgpu, purpose.mig, purpose.partitions, purpose.sharing):
        if request.problem:
            raise ConfigError(request.problem)
    if names.VGPU_CONFIG in labels and VGPU not in (mode, *(each.mode for each in purpose.rules)):
        raise ConfigError(f"vGPU config {purpose.vgpu.config} needs --mode {VGPU}")

    unshared = replace(
        purpose, rules=tuple(map(_unshared, purpose.rules)), sharing=SharingRequest()
    )
    unused = [f"{each} is not taken into account" for each in _unused(file, sources)]
    return Errand(
        unshared, (*unused, *notes, *file.respelled, *[_NO_KUBELET] * (unshared != purpose))
    )


def _only_configs(file: InputFiles) -> dict[str, str]:
    """A file with one config leaves nothing to choose."""
    if not (sources := choices.offered(file)):
        raise ConfigError(
            f"found no GPUProfile and no vendor's config, only {', '.join(_unused(file, {}))}"
        )
    for _, source in sources:
        if len(source.configs) != 1:
            some = ", ".join(list(source.configs)[:40]) + ", ..." * (len(source.configs) > 40)
            raise ConfigError(f"choose from {source.title} with --config: {some}")
    return {format.label: next(iter(source.configs)) for format, source in sources}


def _unused(file: InputFiles, used: formats.Sources) -> Iterator[str]:
    titles = [each.title for each in file.bare.values()]
    titles += [f"ConfigMap {name}" for name in file.config_maps]
    yield from ["GPUPolicy default"] * (file.policy is not None)
    yield from (title for title in titles if all(each.title != title for each in used.values()))
    yield from file.others


def _unshared(rule: Rule) -> Rule:
    return replace(
        rule,
        replicas=None,
        sharing=None,
        resource_name="",
        fail_requests_greater_than_one=None,
        distinct_replicas=False,
    )
