"""Finds the MIG layout that a profile or a config asks of each GPU, and the step to it. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpusteward.api.desired_config import DesiredConfig, MigRequest
from gpusteward.api.layouts import Mig, MigProfile
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import MAX_REPLICAS, Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule, names_specific_gpus
from gpusteward.api.steps import Step
from gpusteward.config import values
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.nvidia.mig import placement, profiles

# The config all-balanced: by the GPU's compute slices, how many instances of each number of slices.
_BALANCED = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}


@dataclass(frozen=True)
class _DesiredMig:
    mig: Mig
    source: str  # who asks for it, for messages


def plan_layouts(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> LayoutPlan:
    """Return the steps that bring the GPUs with a rule to their layouts. Raises RefusalError."""
    present = [gpu for gpu in gpus if gpu.address in rules and not gpu.pci.lost]
    all_present = len(present) == len(rules)
    layouts, warnings = _desired_layouts(present, rules, desired, all_present=all_present)
    steps, names = [], {}
    for gpu in filter(_is_described, present):
        enabled = bool(gpu.mig and gpu.mig.enabled)
        devices = [part.profile for part in _usable_slices(gpu)]
        if layout := layouts.get(gpu.address):
            mig = _validate(gpu, layout)
            enabled, devices = mig.enabled, list(mig.devices)
            step = _on_demand_step(gpu) if layout.mig.on_demand else _step(gpu, mig, layout.source)
            if step:
                steps.append(step)
        resources = map(profiles.resource_name, devices) if enabled else [profiles.WHOLE_GPU]
        names[gpu.address] = set(resources)
    empty = {address for address in layouts if not names[address]}
    on_demand = {address for address, layout in layouts.items() if layout.mig.on_demand}
    # A GPU that cannot be described just now stays as it is.
    on_demand |= {gpu.address for gpu in gpus if gpu.on_demand and gpu.address not in names}
    return LayoutPlan(tuple(steps), names, (), tuple(warnings), empty, on_demand)


def built_in_configs(table: Sequence[MigProfile]) -> dict[str, Mig]:
    """Return the configs that need no ConfigMap, as mig-parted derives them from a GPU."""
    configs = {"all-disabled": Mig(enabled=False), "all-enabled": Mig()}
    # Where two profiles have as many cores, the one of which most fit comes last, and so wins.
    names = (profiles.parse(profile.name) for profile in sorted(table, key=lambda p: p.most))
    by_slices = {name.slices: name.instance for name in names if not name.suffix}
    balanced = _BALANCED.get(max(by_slices, default=0), {})
    if balanced and balanced.keys() <= by_slices.keys():
        devices = {by_slices[slices]: count for slices, count in balanced.items()}
        configs["all-balanced"] = Mig(devices=devices)
    for profile in table:
        configs[f"all-{profiles.dotted(profile.name)}"] = Mig(devices={profile.name: profile.most})
    return configs


def _is_described(gpu: GPUStatus) -> bool:
    """Whether NVML has said enough about a GPU to plan for it.

    Only NVML gives a GPU's memory, so a GPU with memory and no MIG status cannot have MIG.
    """
    if gpu.mig is None:
        return bool(gpu.memory_mib or gpu.unified_memory_mib)
    return bool(gpu.mig.profiles) or not gpu.mig.enabled


def _desired_layouts(
    gpus: Sequence[GPUStatus],
    rules: Mapping[str, Rule],
    desired: DesiredConfig,
    *,
    all_present: bool,
) -> tuple[dict[str, _DesiredMig], list[str]]:
    """Return the layout that is asked of each GPU by address, and warnings. Raises RefusalError.

    Unless `all_present`, a config that fits no GPU may be meant for a lost GPU.
    """
    request, layouts, warnings = desired.mig, {}, []
    profile, config = f"profile {desired.profile}", f"MIG config {request.config}"
    config_applies = bool(gpus) and (request.labelled or any(gpu.mig for gpu in gpus))
    if config_applies and request.problem:
        raise RefusalError("BadMIGConfig", request.problem)
    config_applies = config_applies and bool(request.config)
    unmatched = []
    for gpu in filter(_is_described, gpus):
        from_profile = rules[gpu.address].mig
        from_config = _layout_in_config(request, gpu) if config_applies else None
        sources = ((from_profile, profile), (from_config, config))
        candidates = [_DesiredMig(mig, source) for mig, source in sources if mig]
        if desired.profile_yields_to(request):
            candidates.reverse()
        if candidates:
            layouts[gpu.address] = candidates[0]
        else:
            unmatched.append(gpu)
        if from_profile and from_config and from_profile != from_config:
            warnings.append(f"{candidates[0].source} overrides {candidates[1].source}")
    if config_applies and len(unmatched) == len(gpus):
        if request.labelled and all_present:
            raise RefusalError("BadMIGConfig", _no_match_message(request, gpus))
        warnings.append(_no_match_message(request, gpus))
    elif config_applies and request.rules is None:
        skipped = (gpu for gpu in unmatched if gpu.mig)
        warnings += (f"{config} is not for {gpu.title}, which keeps its layout" for gpu in skipped)
    return layouts, list(dict.fromkeys(warnings))


def _layout_in_config(request: MigRequest, gpu: GPUStatus) -> Mig | None:
    """Return what a MIG config asks of a GPU.

    An entry for all GPUs passes over those without MIG, as it does in mig-parted.
    """
    if request.rules is None:
        mig = built_in_configs(gpu.mig.profiles if gpu.mig else ()).get(request.config.lower())
    elif rule := first_rule(request.rules, gpu):
        mig = rule.mig
        if names_specific_gpus(rule.select):
            return mig
    else:
        return None
    return None if mig and mig.enabled and not gpu.mig else mig


def _no_match_message(request: MigRequest, gpus: Sequence[GPUStatus]) -> str:
    models = ", ".join(sorted({f"{gpu.model} [{gpu.device_id}]" for gpu in gpus}))
    message = f"MIG config {request.config} is for none of this node's GPUs ({models})"
    if not any(gpu.mig for gpu in gpus):
        return f"{message}: they have no MIG mode"
    if request.rules is not None:
        return f"{message}: no entry selects them"
    valid = (name for gpu in gpus if gpu.mig for name in built_in_configs(gpu.mig.profiles))
    return f"{message}; {_suggestions(request.config, dict.fromkeys(valid))}"


def _suggestions(word: str, valid: Iterable[str]) -> str:
    names = tuple(valid)
    nearest = values.close_matches(word, names)[:1]
    return "".join(f"did you mean {name}? " for name in nearest) + f"valid: {', '.join(names)}"


def _usable_slices(gpu: GPUStatus) -> placement.Layout:
    return tuple(part for part in gpu.slices if part.device)


def _validate(gpu: GPUStatus, desired: _DesiredMig) -> Mig:
    """Return the desired layout with the GPU's own names for its profiles. Raises RefusalError."""
    if not desired.mig.enabled:
        return Mig(enabled=False)
    subject = f"{gpu.title} ({gpu.model})"
    if gpu.mig is None:
        hint = "select only the GPUs that have one"
        message = f"{desired.source} asks for MIG on {subject}, which has no MIG mode; {hint}"
        raise RefusalError("NoMIG", message)
    instances = [profile.name for profile in gpu.mig.profiles]
    if desired.mig.devices and not instances:
        hint = "turn the mode on first, with no instances, or use a newer driver"
        message = f"the driver lists no MIG profiles for {subject} while MIG mode is off; {hint}"
        raise RefusalError("UnknownMIGProfile", message)
    devices: dict[str, int] = {}
    for given, count in desired.mig.devices.items():
        try:
            name = profiles.parse(given)
        except ValueError:
            name = None
        valid = list(instances)
        if name and name.instance in instances:
            valid += profiles.partial_compute_profiles(name.instance)
        if str(name) not in valid:
            message = f"{desired.source} asks for {given} on {subject}, which has no such profile"
            raise RefusalError("UnknownMIGProfile", f"{message}; {_suggestions(given, valid)}")
        if str(name) in devices:
            raise RefusalError("BadMIGConfig", f"{desired.source} names {name} twice")
        devices[str(name)] = count
    return Mig(devices={name: count for name, count in devices.items() if count})


def _on_demand_step(gpu: GPUStatus) -> Step | None:
    """Return the step that makes a GPU ready for claims, which then decide on its instances."""
    enabled = gpu.mig and gpu.mig.enabled and not gpu.mig.pending
    if enabled and gpu.on_demand:
        return None
    # An agent that has lost its checkpoint finds the instances of running claims.
    claimed = {device.id for device in gpu.devices if device.claim and not gpu.in_service}
    kept = Counter(part.profile for part in gpu.slices if part.device in claimed)
    return _step(gpu, Mig(devices=dict(kept)), "a claim")


def _step(gpu: GPUStatus, mig: Mig, source: str) -> Step | None:
    """Return the step to a validated layout; None if the GPU has it. Raises RefusalError."""
    if gpu.mig is None:
        return None
    held = {device.id for device in gpu.devices if device.holders}
    slices = placement.place(gpu.mig.profiles, mig.devices, gpu.slices, held)
    if slices is None:
        request = f"{source} asks for {profiles.format_counts(mig.devices)} on {gpu.title}"
        reason = placement.why_no_fit(gpu.mig.profiles, mig.devices)
        raise RefusalError("MIGDoesNotFit", f"{request}, but {reason}")
    usable, kept = _usable_slices(gpu), [part.device for part in slices if part.device]
    changes_mode = mig.enabled != gpu.mig.enabled
    removes, adds = len(kept) < len(usable), len(kept) < len(slices)
    unfinished = len(usable) < len(gpu.slices) or gpu.mig.pending
    if not (changes_mode or removes or adds or unfinished):
        return None
    # Advertised as one device, the instances have one id, and what it stands for would change.
    replaces_merged = gpu.merged and bool(usable) and (removes or adds)
    text = f"turn MIG mode {'on' if mig.enabled else 'off'} for {gpu.title}"
    if mig.devices:
        text = f"give {gpu.title} {profiles.format_counts(mig.devices)}"
    return Step(
        "Partition",
        text,
        gpu.vendor,
        (gpu.address,),
        disruptive=changes_mode or removes or replaces_merged,
        mig=mig,
        slices=slices,
        keeps={} if replaces_merged else dict.fromkeys(kept, MAX_REPLICAS),
    )
