"""The cluster as it would be with a file applied, and what `plan` cannot foresee of it. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from gpusteward.api.change import OperandUse
from gpusteward.api.meta import Model
from gpusteward.api.operand import BUILT_IN, Operand
from gpusteward.api.policy import PolicySpec
from gpusteward.cli import choices
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.plan.drivers import config_maps_of, driver_operands
from gpusteward.cli.render.layout_chart import some
from gpusteward.cli.view import ClusterView
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.controller.node_spec import Catalog, Role, profile_of, role
from gpusteward.controller.operands.render import enabled_operands

_PLANNED = (
    "observeOnly",
    "nodeSelector",
    "defaultMode",
    "defaultProfile",
    "allocation",
    "resourceNames",
    "validation.checks",
    "disruption",
    "nvidia.",
    "amd.",
    "intel.",
)
_PLANNED_OF_OPERANDS = ("enabled", "role", "vendors", "modes")
# These make a driver's recipe.
_PLANNED_OF_DRIVERS = (
    *("repository", "image", "version", "osSuffix", "usePrecompiled", "args", "env", "config"),
    *("kernelModuleType", "licensingConfig", "repoConfig", "certConfig", "secretEnv"),
)


def with_files(
    view: ClusterView, file: InputFiles, labels: Mapping[str, str | None] | None = None
) -> ClusterView:
    """`labels` are those to be tried, and may choose from any of the files. Raises ConfigError."""
    policy, operands = file.policy or view.catalog.policy, view.catalog.operands
    if file.policy:
        for name, operand in file.policy.operands.items():
            if name not in BUILT_IN and operand.template is None:
                raise ConfigError(
                    f"spec.operands.{name} has no template; built in are {', '.join(BUILT_IN)}"
                )
        operands = _operands(view, file.policy)
    named = _named_config_maps(view, file)
    for source in named.values():
        if flaw := next(source.flaws(), None):
            raise ConfigError(flaw)
    sources = {
        **view.catalog.sources,
        **named,
        **file.bare,
        **choices.sources_for(labels or {}, file),
    }
    profiles = {**view.catalog.profiles, **file.profiles}
    return replace(view, catalog=Catalog(policy, profiles, sources, operands))


def not_considered(
    before: ClusterView, after: ClusterView, file: InputFiles, nodes: Sequence[str]
) -> Iterator[str]:
    """Yield each part of the file that has no bearing on the answer, and why."""
    policy = after.catalog.policy or PolicySpec()
    used = {profile_of(after.nodes[name].labels, policy) for name in nodes}
    for name in sorted(file.profiles.keys() - used):
        yield f"GPUProfile {name}: none of these nodes asks for it; name nodes and --profile {name}"
    yield from _unused_configs(after, file, nodes)
    yield from (f"the spelling of {each}" for each in file.respelled)
    yield from unpredictable_changes(before, after, file)
    if file.policy:
        yield "the GPUPolicy's CEL rules: `kubectl apply --dry-run=server` checks those"


def unpredictable_changes(
    before: ClusterView, after: ClusterView, file: InputFiles
) -> Iterator[str]:
    """Yield each part of the change that may change nodes in ways that `plan` cannot see."""
    old, new = before.catalog.policy or PolicySpec(), after.catalog.policy or PolicySpec()
    yield from (f"{each}: only gpusteward's own settings are planned" for each in file.others)
    if fields := [path for path in _changed(old, new) if not _is_planned(path, old, new)]:
        yield f"the GPUPolicy's changes to {', '.join(fields)}: the planner does not read them"
    for name, why in after.drivers.unknown.items():
        yield f"whether nodes run the driver that operand {name} asks for: {why}"
    joining = sorted(
        name
        for name, node in after.nodes.items()
        if name not in after.gpu_nodes and role(node, None, new) is Role.MANAGED
        if not before.nodes[name].is_selected_by(old)
    )
    if joining:
        yield f"{some(joining)}: the policy selects them, and no agent has described them yet"


def _named_config_maps(view: ClusterView, file: InputFiles) -> formats.Sources:
    """Return the file's ConfigMaps that the controller would read."""
    found = {}
    for format in formats.FORMATS:
        name = format.config_map(file.policy or view.catalog.policy)
        if (given := file.config_maps.get(name)) and given.namespace in ("", view.namespace):
            found[format] = formats.read(format, f"ConfigMap {name}", given.data)
    return found


def _unused_configs(after: ClusterView, file: InputFiles, nodes: Sequence[str]) -> Iterator[str]:
    policy, named = after.catalog.policy or PolicySpec(), _named_config_maps(after, file)
    offered = choices.offered(file)
    for format, source in offered:
        where = f"ConfigMap in namespace {after.namespace} that {format.setting}.name names"
        labelled = any(format.label in after.nodes[name].labels for name in nodes)
        if after.catalog.sources.get(format) != source:
            yield f"{source.title}: it is not the {where}; --config tries it all the same"
        elif not (labelled or format.chosen(policy).default or format is formats.VGPU):
            yield f"{source.title}: none of these nodes asks for a config of it; add --config NAME"
        elif named.get(format) != source:
            yield f"where {source.title} is kept: the cluster reads only the {where}"
    known = {each.title for each in (*named.values(), *(source for _, source in offered))}
    for driver in driver_operands(policy).values():
        known |= {f"ConfigMap {name}" for name in config_maps_of(driver)}
    for title in sorted({f"ConfigMap {name}" for name in file.config_maps} - known):
        yield f"{title}: it holds no vendor's config"


def _operands(view: ClusterView, policy: PolicySpec) -> tuple[OperandUse, ...]:
    stored = (use for gpu_node in view.gpu_nodes.values() for use in gpu_node.spec.operands)
    retired = {use.name: structs.replace(use, retired=True) for use in stored}
    return tuple(use for _, use in sorted((retired | enabled_operands(policy)).items()))


def _changed(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yield the paths at which two policies differ, down to an operand's own fields."""
    if path == "operands":
        keys = sorted(old.keys() | new.keys())
        parts = [(key, old.get(key, Operand()), new.get(key, Operand())) for key in keys]
    elif isinstance(new, Model) and type(old) is type(new) and path.count(".") < 2:
        fields = structs.fields(new)
        parts = [(f.encode_name, getattr(old, f.name), getattr(new, f.name)) for f in fields]
    else:
        yield from [path] * (old != new)
        return
    for key, before, after in parts:
        yield from _changed(before, after, f"{path}.{key}".lstrip("."))


def _is_planned(path: str, old: PolicySpec, new: PolicySpec) -> bool:
    section, _, rest = path.partition(".")
    if section != "operands":
        return path.startswith(_PLANNED)
    name, _, field = rest.partition(".")
    if name not in enabled_operands(new) or name not in enabled_operands(old):
        return True  # it stops, starts, or runs nowhere
    of_driver = name in driver_operands(new) and field in _PLANNED_OF_DRIVERS
    return of_driver or field in _PLANNED_OF_OPERANDS
