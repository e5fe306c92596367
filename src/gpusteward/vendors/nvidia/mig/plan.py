"""The step that takes each GPU to the MIG layout that is asked of it. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.mig import Mig
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import MAX_REPLICAS, Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.nvidia.mig import placement, profiles
from gpusteward.vendors.nvidia.mig.wishes import Wish, choices, is_described, wishes


def plan_layouts(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> LayoutPlan:
    ours = [gpu for gpu in gpus if gpu.address in rules and not gpu.pci.lost]
    asked, warnings = wishes(ours, rules, desired, all_present=len(ours) == len(rules))
    steps, names = [], {}
    for gpu in filter(is_described, ours):
        enabled, devices = bool(gpu.mig and gpu.mig.enabled), [s.profile for s in _usable(gpu)]
        if wish := asked.get(gpu.address):
            mig = _checked(gpu, wish)
            enabled, devices = mig.enabled, list(mig.devices)
            step = _clearing(gpu) if wish.mig.on_demand else _step(gpu, mig, wish.source)
            if step:
                steps.append(step)
        names[gpu.address] = set(map(profiles.resource, devices)) if enabled else {profiles.WHOLE}
    empty = {address for address in asked if not names[address]}
    on_demand = {address for address, wish in asked.items() if wish.mig.on_demand}
    # One that cannot be described just now stays as it is.
    on_demand |= {gpu.address for gpu in gpus if gpu.on_demand and gpu.address not in names}
    return LayoutPlan(tuple(steps), names, (), tuple(warnings), empty, on_demand)


def _usable(gpu: GPUStatus) -> placement.Layout:
    return tuple(each for each in gpu.slices if each.device)


def _checked(gpu: GPUStatus, wish: Wish) -> Mig:
    """Return the wish in the spelling that the hardware's own layout has."""
    if not wish.mig.enabled:
        return Mig(enabled=False)
    subject = f"{gpu.title} ({gpu.model})"
    if gpu.mig is None:
        hint = "select only the GPUs that have one"
        message = f"{wish.source} asks for MIG on {subject}, which has no MIG mode; {hint}"
        raise RefusalError("NoMIG", message)
    valid = [each.name for each in gpu.mig.profiles]
    if wish.mig.devices and not valid:
        hint = "turn the mode on first, with no instances, or use a newer driver"
        message = f"the driver lists no MIG profiles for {subject} while MIG mode is off; {hint}"
        raise RefusalError("UnknownMIGProfile", message)

    devices: dict[str, int] = {}
    for spelt, count in wish.mig.devices.items():
        try:
            name = profiles.parse(spelt)
        except ValueError:
            name = None
        parts = profiles.parts(name.instance) if name and name.instance in valid else []
        if str(name) not in valid + parts:
            asked = f"{wish.source} asks for {spelt} on {subject}, which has no such profile"
            raise RefusalError("UnknownMIGProfile", f"{asked}; {choices(spelt, valid + parts)}")
        if str(name) in devices:
            raise RefusalError("BadMIGConfig", f"{wish.source} names {name} twice")
        devices[str(name)] = count
    return Mig(devices={name: count for name, count in devices.items() if count})


def _clearing(gpu: GPUStatus) -> Step | None:
    """Return the step that makes a GPU ready for claims, which then decide on its instances."""
    enabled = gpu.mig and gpu.mig.enabled and not gpu.mig.pending
    if enabled and gpu.on_demand:
        return None
    # An agent that has lost its memory finds the instances of running claims.
    claimed = {device.id for device in gpu.devices if device.claim and not gpu.in_service}
    kept = Counter(each.profile for each in gpu.slices if each.device in claimed)
    return _step(gpu, Mig(devices=dict(kept)), "a claim")


def _step(gpu: GPUStatus, mig: Mig, source: str) -> Step | None:
    if gpu.mig is None:
        return None
    held = {device.id for device in gpu.devices if device.holders}
    slices = placement.place(gpu.mig.profiles, mig.devices, gpu.slices, held)
    if slices is None:
        asked = f"{source} asks for {profiles.spell(mig.devices)} on {gpu.title}"
        reason = placement.obstacle(gpu.mig.profiles, mig.devices)
        raise RefusalError("MIGDoesNotFit", f"{asked}, but {reason}")

    kept = [each.device for each in slices if each.device]
    switches = mig.enabled != gpu.mig.enabled
    loses, gains = len(kept) < len(_usable(gpu)), len(kept) < len(slices)
    unfinished = len(_usable(gpu)) < len(gpu.slices) or gpu.mig.pending
    if not (switches or loses or gains or unfinished):
        return None
    # Offered as one, the instances have one id, and what it stands for would change.
    renews = gpu.merged and bool(_usable(gpu)) and (loses or gains)
    text = f"turn MIG mode {'on' if mig.enabled else 'off'} for {gpu.title}"
    if mig.devices:
        text = f"give {gpu.title} {profiles.spell(mig.devices)}"
    return Step(
        "Partition",
        text,
        gpu.vendor,
        (gpu.address,),
        disruptive=switches or loses or renews,
        mig=mig,
        slices=slices,
        keeps={} if renews else dict.fromkeys(kept, MAX_REPLICAS),
    )
