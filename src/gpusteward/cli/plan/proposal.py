"""Applies the files of `plan -f` to a view of the cluster, and says what `plan` omits. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from gpusteward.api.meta import Model
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import Operand
from gpusteward.api.policy import PolicySpec
from gpusteward.cli import inputs
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.output import short_list
from gpusteward.cli.plan.drivers import config_maps_of, driver_operands
from gpusteward.cli.view import ClusterView
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.controller.node_spec import Catalog, Role, profile_of, role
from gpusteward.controller.operands.render import enabled_operands
from gpusteward.vendors.registry import BUILT_IN_OPERANDS, CONFIG_FORMATS, MANIFESTS

# The fields of a GPUPolicy whose effects `plan` can show, as the beginnings of their paths.
_PLANNED_FIELDS = (
    "observeOnly",
    "nodeSelector",
    "defaultMode",
    "defaultProfile",
    "allocation",
    "resourceNames",
    "validation.checks",
    "disruption",
    *(f"{manifest.name}." for manifest in MANIFESTS),
)
_PLANNED_OPERAND_FIELDS = ("enabled", "role", "vendors", "modes")
# These make up a driver's revision.
_PLANNED_DRIVER_FIELDS = (
    *("repository", "image", "version", "osSuffix", "usePrecompiled", "args", "env", "config"),
    *("kernelModuleType", "licensingConfig", "repoConfig", "certConfig", "secretEnv"),
)


def with_files(
    view: ClusterView, files: InputFiles, labels: Mapping[str, str | None] | None = None
) -> ClusterView:
    """Return the cluster as it would be with the files applied. Raises ConfigError.

    `labels` are those that will be tried on nodes. They may choose a config from any of the files.
    """
    policy, operands = files.policy or view.catalog.policy, view.catalog.operands
    if files.policy:
        for name, operand in files.policy.operands.items():
            if name not in BUILT_IN_OPERANDS and operand.template is None:
                built_in = ", ".join(BUILT_IN_OPERANDS)
                raise ConfigError(f"spec.operands.{name} has no template; built in are {built_in}")
        operands = _operands(view, files.policy)
    named = _named_config_maps(view, files)
    for source in named.values():
        if flaw := next(source.flaws(), None):
            raise ConfigError(flaw)
    sources = {
        **view.catalog.sources,
        **named,
        **files.bare,
        **inputs.sources_for_labels(labels or {}, files),
    }
    profiles = {**view.catalog.profiles, **files.profiles}
    return replace(view, catalog=Catalog(policy, profiles, sources, operands))


def not_considered(
    before: ClusterView, after: ClusterView, files: InputFiles, nodes: Sequence[str]
) -> Iterator[str]:
    """Yield each part of the files that has no bearing on the plan for these nodes, and why."""
    policy = after.catalog.policy or PolicySpec()
    used = {profile_of(after.nodes[name].labels, policy) for name in nodes}
    for name in sorted(files.profiles.keys() - used):
        yield f"GPUProfile {name}: none of these nodes asks for it; name nodes and --profile {name}"
    yield from _unused_configs(after, files, nodes)
    yield from (f"the spelling of {note}" for note in files.respelled)
    yield from unpredictable_changes(before, after, files)
    if files.policy:
        yield "the GPUPolicy's CEL rules: `kubectl apply --dry-run=server` checks those"


def unpredictable_changes(
    before: ClusterView, after: ClusterView, files: InputFiles
) -> Iterator[str]:
    """Yield each part of the change that may affect nodes in ways that `plan` cannot see."""
    old, new = before.catalog.policy or PolicySpec(), after.catalog.policy or PolicySpec()
    yield from (f"{other}: only gpusteward's own settings are planned" for other in files.others)
    if fields := [path for path in _changed_paths(old, new) if not _is_planned(path, old, new)]:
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
        yield f"{short_list(joining)}: the policy selects them, and no agent has described them yet"


def _named_config_maps(view: ClusterView, files: InputFiles) -> formats.Sources:
    """Return the files' ConfigMaps that the policy names, and so the controller would read."""
    sources = {}
    for format in CONFIG_FORMATS:
        name = format.config_map(files.policy or view.catalog.policy)
        if (data := files.config_map_data(name, view.namespace)) is not None:
            sources[format] = formats.read(format, f"ConfigMap {name}", data)
    return sources


def _unused_configs(after: ClusterView, files: InputFiles, nodes: Sequence[str]) -> Iterator[str]:
    policy, named = after.catalog.policy or PolicySpec(), _named_config_maps(after, files)
    configs = files.vendor_configs()
    for format, source in configs:
        where = f"ConfigMap in namespace {after.namespace} that {format.setting}.name names"
        labelled = any(format.label in after.nodes[name].labels for name in nodes)
        if after.catalog.sources.get(format) != source:
            yield f"{source.title}: it is not the {where}; --config tries it all the same"
        elif not (labelled or format.chosen(policy).default or format.usual_config):
            yield f"{source.title}: none of these nodes asks for a config of it; add --config NAME"
        elif named.get(format) != source:
            yield f"where {source.title} is kept: the cluster reads only the {where}"
    known = {source.title for _, source in (*named.items(), *configs)}
    for driver in driver_operands(policy).values():
        known |= {f"ConfigMap {name}" for name in config_maps_of(driver)}
    for title in sorted({f"ConfigMap {name}" for name in files.config_maps} - known):
        yield f"{title}: it holds no vendor's config"


def _operands(view: ClusterView, policy: PolicySpec) -> tuple[OperandUse, ...]:
    """Return the operands that a policy enables, and as retired the others that nodes have."""
    stored = (use for gpu_node in view.gpu_nodes.values() for use in gpu_node.spec.operands)
    retired = {use.name: structs.replace(use, retired=True) for use in stored}
    return tuple(use for _, use in sorted((retired | enabled_operands(policy)).items()))


def _changed_paths(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yield the paths at which two policies differ, down to an operand's own fields."""
    if path == "operands":
        keys = sorted(old.keys() | new.keys())
        children = [(key, old.get(key, Operand()), new.get(key, Operand())) for key in keys]
    elif isinstance(new, Model) and type(old) is type(new) and path.count(".") < 2:
        fields = structs.fields(new)
        children = [(f.encode_name, getattr(old, f.name), getattr(new, f.name)) for f in fields]
    else:
        if old != new:
            yield path
        return
    for key, before, after in children:
        yield from _changed_paths(before, after, f"{path}.{key}".lstrip("."))


def _is_planned(path: str, old: PolicySpec, new: PolicySpec) -> bool:
    section, _, rest = path.partition(".")
    if section != "operands":
        return path.startswith(_PLANNED_FIELDS)
    name, _, field = rest.partition(".")
    if name not in enabled_operands(new) or name not in enabled_operands(old):
        return True  # the operand stops, starts, or runs nowhere
    is_driver_field = name in driver_operands(new) and field in _PLANNED_DRIVER_FIELDS
    return is_driver_field or field in _PLANNED_OPERAND_FIELDS
