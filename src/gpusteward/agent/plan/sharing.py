"""Decides how each device is shared, and plans the step that changes its sharing. No I/O."""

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
    """The settings that decide how one GPU's devices are named and shared.

    A device's `names` are the vendor's: its plain resource name, then any name that tells its size.
    """

    rule: Rule = field(default_factory=Rule)  # the profile's
    by_resource: tuple[SharedResource, ...] = ()  # the vendor's config, unless the profile wins
    naming: NamingStrategy = "auto"
    mixed: bool = False  # its devices end up named after their sizes
    warning: str = ""

    def merges(self, slices: Sequence[Slice]) -> bool:
        """Whether a GPU with these partitions is offered as one device."""
        return self.naming == "none" and bool(slices)

    def entry(self, names: Sequence[str]) -> SharedResource | None:
        """Return the entry of the vendor's config that matches a device."""
        in_force = names[:1] if self.naming == "none" else names[-1:] if self.mixed else names
        return next((entry for entry in self.by_resource if entry.resource in in_force), None)

    def before_renaming(self, naming: NamingStrategy, *, mixed: bool) -> "SharingConfig":
        """Return the config under a GPU's present names, if only the node's layouts change them."""
        return replace(self, mixed=mixed) if naming == self.naming == "auto" else self

    def share(self, names: Sequence[str]) -> Share:
        """Return how a device is to be shared."""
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
    """Return a GPU's sharing, from its rule or from the vendor's config. Raises RefusalError."""
    request = desired.sharing
    if gpu.vendor != request.vendor or not (request.config or request.problem):
        return SharingConfig(rule)
    if rule.replicas is not None and not desired.profile_yields_to(request):
        warning = desired.override_warning("device plugin", request.config)
        return SharingConfig(rule, warning=warning)
    if request.problem:
        raise RefusalError("BadSharingConfig", request.problem)
    entries = tuple(entry for entry in request.resources if selects(entry.rule.select, gpu))
    return SharingConfig(Rule(resource_name=rule.resource_name), entries)


def share_step(
    gpu: GPUStatus, devices: Sequence[DeviceStatus], sharing: SharingConfig
) -> Step | None:
    """Return the step that gives these devices their new sharing. None if they have it already.

    `devices` are those of the GPU that no other step removes.
    """
    wanted = {device.id: sharing.share(device.names) for device in devices}
    regrouped = gpu.merged != sharing.merges(gpu.slices)
    # Names that follow the node's layouts take no step, and nor does the sharing that goes by
    # those names, as a change to another device must not disturb this device's pods.
    renamed = gpu.naming != sharing.naming
    old_sharing = sharing.before_renaming(gpu.naming, mixed=gpu.mixed)
    changed = [
        device
        for device in devices
        if regrouped
        or renamed
        or device.share not in (wanted[device.id], old_sharing.share(device.names))
    ]
    if not changed:
        return None

    def kept(device: DeviceStatus) -> int:
        by_size = len(set(device.names)) > 1 and not device.share.resource_name
        if regrouped or (renamed and by_size and gpu.mixed != sharing.mixed):
            return 0
        return _kept_replicas(device.share, wanted[device.id])

    keeps = {device.id: MAX_REPLICAS for device in gpu.devices}
    keeps |= {device.id: kept(device) for device in changed}
    how = " and ".join(dict.fromkeys(_describe(wanted[device.id]) for device in changed))
    if regrouped:
        how = f"{'slice by slice' if gpu.merged else 'as one device'}, {how}"
    elif renamed:
        how = f"by the naming strategy {sharing.naming}, {how}"
    return Step(
        "Share",
        f"offer {gpu.title} {how}",
        gpu.vendor,
        (gpu.address,),
        disruptive=min(keeps.values()) < MAX_REPLICAS,
        keeps={device: count for device, count in keeps.items() if count},
    )


def _kept_replicas(old: Share, new: Share) -> int:
    """Count the replicas that keep their name and their meaning. MAX_REPLICAS means all."""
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
