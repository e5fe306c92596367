"""How each device is to be shared, and what it takes to get there. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpusteward.api.desired_config import DesiredConfig, SharedResource
from gpusteward.api.layouts import NamingStrategy, Share, Slice
from gpusteward.api.node import DeviceStatus, GPUStatus
from gpusteward.api.profile import MAX_REPLICAS, Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import selects
from gpusteward.api.steps import Step


@dataclass(frozen=True)
class SharingConfig:
    """All that decides how one GPU's devices are offered."""

    rule: Rule = field(default_factory=Rule)  # the profile's
    by_resource: tuple[SharedResource, ...] = ()  # the vendor's config, where that counts
    naming: NamingStrategy = "auto"
    mixed: bool = False  # its devices end up named after their sizes
    warning: str = ""

    def merges(self, slices: Sequence[Slice]) -> bool:
        return self.naming == "none" and bool(slices)

    def entry(self, names: Sequence[str]) -> SharedResource | None:
        """Return what the vendor's config says of a device, given the vendor's names for it."""
        called = names[:1] if self.naming == "none" else names[-1:] if self.mixed else names
        return next((each for each in self.by_resource if each.resource in called), None)

    def before_renaming(self, naming: NamingStrategy, *, mixed: bool) -> "SharingConfig":
        """Return the terms under a GPU's present names, if only the node's layouts change those."""
        return replace(self, mixed=mixed) if naming == self.naming == "auto" else self

    def share(self, names: Sequence[str]) -> Share:
        entry = self.entry(names)
        rule = entry.rule if entry else self.rule
        name = self.rule.resource_name or rule.resource_name
        if (rule.replicas or 1) == 1:
            return Share(resource_name=name)
        one_only = rule.fail_requests_greater_than_one
        return Share(
            replicas=rule.replicas or 1,
            strategy=rule.sharing or "time-slicing",
            resource_name=name,
            one_only=rule.sharing == "mps" if one_only is None else one_only,
            distinct=rule.distinct_replicas,
        )


def sharing_for(gpu: GPUStatus, rule: Rule, desired: DesiredConfig) -> SharingConfig:
    """Raises RefusalError."""
    request = desired.sharing
    if gpu.vendor != request.vendor or not (request.config or request.problem):
        return SharingConfig(rule)
    if rule.replicas is not None and not desired.profile_yields_to(request):
        return SharingConfig(
            rule, warning=desired.override_warning("device plugin", request.config)
        )
    if request.problem:
        raise RefusalError("BadSharingConfig", request.problem)
    entries = tuple(each for each in request.resources if selects(each.rule.select, gpu))
    return SharingConfig(Rule(resource_name=rule.resource_name), entries)


def share_step(
    gpu: GPUStatus, devices: Sequence[DeviceStatus], terms: SharingConfig
) -> Step | None:
    """Return the step for those of a GPU's devices that no other step removes."""
    wanted = {each.id: terms.share(each.names) for each in devices}
    regrouped = gpu.merged != terms.merges(gpu.slices)
    # Names that follow the node's layouts take no step, and nor does the sharing that goes by
    # those names, as a change to another device must not disturb this one's pods.
    renamed = gpu.naming != terms.naming
    present = terms.before_renaming(gpu.naming, mixed=gpu.mixed)
    changed = [
        device
        for device in devices
        if regrouped
        or renamed
        or device.share not in (wanted[device.id], present.share(device.names))
    ]
    if not changed:
        return None

    def kept(device: DeviceStatus) -> int:
        by_size = len(set(device.names)) > 1 and not device.share.resource_name
        if regrouped or (renamed and by_size and gpu.mixed != terms.mixed):
            return 0
        return _kept(device.share, wanted[device.id])

    keeps = {each.id: MAX_REPLICAS for each in gpu.devices}
    keeps |= {each.id: kept(each) for each in changed}
    how = " and ".join(dict.fromkeys(_describe(wanted[each.id]) for each in changed))
    if regrouped:
        how = f"{'slice by slice' if gpu.merged else 'as one device'}, {how}"
    elif renamed:
        how = f"by the naming strategy {terms.naming}, {how}"
    return Step(
        "Share",
        f"offer {gpu.title} {how}",
        gpu.vendor,
        (gpu.address,),
        disruptive=min(keeps.values()) < MAX_REPLICAS,
        keeps={device: count for device, count in keeps.items() if count},
    )


def _kept(old: Share, new: Share) -> int:
    """Count the replicas that go on being called and meaning the same."""
    if (old.strategy, old.resource_name) != (new.strategy, new.resource_name):
        return 0
    if old.replicas == new.replicas:
        return MAX_REPLICAS
    # A pod that has a device to itself, or a fixed part of it, was promised just that.
    if 1 in (old.replicas, new.replicas) or new.strategy == "mps":
        return 0
    return new.replicas if new.replicas < old.replicas else MAX_REPLICAS


def _describe(share: Share) -> str:
    how = "unshared" if share.replicas == 1 else f"{share.replicas} ways by {share.strategy}"
    return f"{how} as {share.resource_name}" if share.resource_name else how
