"""Which MIG layout is asked of each GPU, by its profile's rule or by a MIG config. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpusteward.api.change import DesiredConfig
from gpusteward.api.configs import MigRequest
from gpusteward.api.mig import Mig, MigProfile
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.api.rules import first_rule, singles_out
from gpusteward.config import values
from gpusteward.vendors.nvidia.mig import profiles

# By the GPU's compute slices, how many instances of each number of slices.
_BALANCED = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}


@dataclass(frozen=True)
class Wish:
    mig: Mig
    source: str


def is_described(gpu: GPUStatus) -> bool:
    """Only NVML tells a GPU's memory, so one that has memory and no MIG mode cannot have one."""
    if gpu.mig is None:
        return bool(gpu.memory_mib or gpu.unified_memory_mib)
    return bool(gpu.mig.profiles) or not gpu.mig.enabled


def wishes(
    gpus: Sequence[GPUStatus],
    rules: Mapping[str, Rule],
    desired: DesiredConfig,
    *,
    all_present: bool,
) -> tuple[dict[str, Wish], list[str]]:
    """Return the wishes by address, and warnings. Raises RefusalError.

    Unless `all_present`, a config that fits no GPU may be meant for a lost one.
    """
    request, found, warnings = desired.mig, {}, []
    profile, config = f"profile {desired.profile}", f"MIG config {request.config}"
    in_force = bool(gpus) and (request.labelled or any(gpu.mig for gpu in gpus))
    if in_force and request.problem:
        raise RefusalError("BadMIGConfig", request.problem)
    in_force = in_force and bool(request.config)

    unmatched = []
    for gpu in filter(is_described, gpus):
        own, theirs = rules[gpu.address].mig, _from_config(request, gpu) if in_force else None
        offers = [Wish(mig, source) for mig, source in ((own, profile), (theirs, config)) if mig]
        if desired.yields_to(request):
            offers.reverse()
        if offers:
            found[gpu.address] = offers[0]
        else:
            unmatched.append(gpu)
        if own and theirs and own != theirs:
            warnings.append(f"{offers[0].source} overrides {offers[1].source}")

    if in_force and len(unmatched) == len(gpus):
        if request.labelled and all_present:
            raise RefusalError("BadMIGConfig", _no_match(request, gpus))
        warnings.append(_no_match(request, gpus))
    elif in_force and request.rules is None:
        spared = (gpu for gpu in unmatched if gpu.mig)
        warnings += (f"{config} is not for {gpu.title}, which keeps its layout" for gpu in spared)
    return found, list(dict.fromkeys(warnings))


def built_in(table: Sequence[MigProfile]) -> dict[str, Mig]:
    """Return the configs that need no ConfigMap, as mig-parted derives them from a GPU."""
    configs = {"all-disabled": Mig(enabled=False), "all-enabled": Mig()}
    names = ((profiles.parse(each.name), each.most) for each in table)
    # Where two have as many cores, the one of which most fit comes last, and so wins.
    plain = {n.slices: n.instance for n, _ in sorted(names, key=lambda x: x[1]) if not n.suffix}
    formula = _BALANCED.get(max(plain, default=0), {})
    if formula and formula.keys() <= plain.keys():
        configs["all-balanced"] = Mig(devices={plain[size]: n for size, n in formula.items()})
    for each in table:
        configs[f"all-{profiles.dotted(each.name)}"] = Mig(devices={each.name: each.most})
    return configs


def choices(word: str, valid: Iterable[str]) -> str:
    names = tuple(valid)
    nearest = values.close_matches(word, names)[:1]
    return "".join(f"did you mean {each}? " for each in nearest) + f"valid: {', '.join(names)}"


def _from_config(request: MigRequest, gpu: GPUStatus) -> Mig | None:
    """An entry for all GPUs passes over those without MIG, as it does in mig-parted."""
    if request.rules is None:
        mig = built_in(gpu.mig.profiles if gpu.mig else ()).get(request.config.lower())
    elif rule := first_rule(request.rules, gpu):
        mig = rule.mig
        if singles_out(rule.select):
            return mig
    else:
        return None
    return None if mig and mig.enabled and not gpu.mig else mig


def _no_match(request: MigRequest, gpus: Sequence[GPUStatus]) -> str:
    models = ", ".join(sorted({f"{gpu.model} [{gpu.device_id}]" for gpu in gpus}))
    message = f"MIG config {request.config} is for none of this node's GPUs ({models})"
    if not any(gpu.mig for gpu in gpus):
        return f"{message}: they have no MIG mode"
    if request.rules is not None:
        return f"{message}: no entry selects them"
    valid = dict.fromkeys(name for gpu in gpus if gpu.mig for name in built_in(gpu.mig.profiles))
    return f"{message}; {choices(request.config, valid)}"
