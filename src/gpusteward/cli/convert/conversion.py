"""Runs the vendors' converters, and makes one policy with its profiles and ConfigMaps."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from gpusteward.api.meta import API_VERSION
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.profile import ProfileSpec
from gpusteward.api.schema import Schema, structural
from gpusteward.cli.convert.classify import accepted, config_converters, converters
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.controller.operands import images
from gpusteward.convert import pools, references
from gpusteward.convert.draft import Draft
from gpusteward.convert.inputs import ConfigMap, Inputs
from gpusteward.convert.report import CARRIED, Report, unneeded, unsupported
from gpusteward.vendors.common.pod_templates import OperandError
from gpusteward.vendors.config_sources import format_of_data
from gpusteward.vendors.names import VENDOR_LISTS
from gpusteward.vendors.registry import BUILT_IN_OPERANDS, CONFIG_FORMATS


@dataclass(frozen=True)
class Conversion:
    """What `convert` prints."""

    objects: list[dict[str, Any]]  # in the order in which they can be applied
    reports: list[tuple[str, Report]]  # of each document, with its title
    todo: list[str]


def convert(inputs: Inputs, namespace: str, *, profiles: bool = True) -> Conversion:
    """Convert all inputs. Where two of them disagree, the first to be read wins.

    `profiles` also makes a GPUProfile of each config that the policy keeps. Raises ConfigError.
    """
    draft, vendors = Draft(_policy_schema()), converters().values()
    for converter in vendors:
        converter.read(draft, inputs)
    has_settings = bool(inputs.documents_read)
    if not (has_settings or any(config_map.format for config_map in inputs.config_maps)):
        titles = [obj.title for obj in inputs.objects] + [obj.title for obj in inputs.config_maps]
        only = ", ".join(titles[:3])
        raise ConfigError(f"found nothing to convert, only {only}; give {accepted()}")
    pools.add_profiles(draft, [label for vendor in vendors for label in vendor.gpu_node_labels])

    reports = [(root.title, root.report()) for root in inputs.documents_read]
    reports += _convert_config_maps(draft, inputs, profiles=profiles)
    unread = {unsupported("convert reads no settings from it"): ["all of it"]}
    reports += [(obj.title, unread) for obj in inputs.objects if obj not in inputs.objects_read]

    todo = [*draft.todo, *(task for vendor in vendors for task in vendor.todo(draft))]
    todo += _pin_mirrored_versions(draft)
    todo += _operand_todo(draft)
    todo += references.todo(draft, namespace)
    # With no policy to put out, applying the result leaves the cluster's own alone.
    return Conversion(_objects(draft, namespace, with_policy=has_settings), reports, todo)


@functools.cache
def _policy_schema() -> Schema:
    return structural(PolicySpec, VENDOR_LISTS, defaults=False)


def _convert_config_maps(
    draft: Draft, inputs: Inputs, *, profiles: bool
) -> list[tuple[str, Report]]:
    """Convert the ConfigMaps that were given or embedded in Helm values, and report on each."""
    has_settings = bool(inputs.documents_read)
    embedded = [
        ConfigMap(name, f"ConfigMap {name}", data, format_of_data(data))
        for name, data in draft.config_maps.items()
    ]
    kept = list(embedded)
    if has_settings:
        by_format = config_converters()
        in_order = [by_format[format] for format in CONFIG_FORMATS if format in by_format]
        kept += references.keep_config_maps(draft, inputs.config_maps, in_order)
    reports = []
    for config_map in (*embedded, *inputs.config_maps):
        try:
            report = _convert_configs(draft, config_map, kept=config_map in kept, profiles=profiles)
        except ConfigError as error:
            if config_map in kept or not (has_settings and config_map.name):
                raise
            report = {unsupported(f"nothing uses it, and it is flawed: {error}"): ["all of it"]}
        reports.append((config_map.title, report))
    return reports


def _convert_configs(draft: Draft, config_map: ConfigMap, *, kept: bool, profiles: bool) -> Report:
    if not (converter := config_map.format and config_converters().get(config_map.format)):
        outcome = CARRIED if kept else unneeded("the policy does not name it")
        return {outcome: list(config_map.data) or ["data"]}
    source = formats.read(converter.format, config_map.title, config_map.data)
    if error := next(source.flaws(), None):
        raise ConfigError(error)
    return converter.convert(draft, source, kept=kept, profiles=profiles)


def _pin_mirrored_versions(draft: Draft) -> list[str]:
    """Give our default version to each operand that has only a repository, and say so.

    Partial Helm values name a mirror, and leave the version to the vendor's chart.
    """
    todo = []
    for name, built_in in BUILT_IN_OPERANDS.items():
        target, default = f"operands.{name}", built_in.image
        mirrored = draft.get(f"{target}.repository") not in (None, default.repository)
        if mirrored and default.version and not draft.get(f"{target}.version"):
            draft.set_default(f"{target}.version", default.version)
            if draft.get(f"{target}.enabled"):
                todo.append(f"See that {target}.repository has the version {default.version}.")
    return todo


def _operand_todo(draft: Draft) -> Iterator[str]:
    """Name each enabled operand that cannot run, or that its vendor's converter has advice on."""
    policy = msgspec.convert(draft.policy(), PolicySpec)
    enabled = {name: settings for name, settings in policy.operands.items() if settings.enabled}
    for name in sorted(enabled):
        built_in = BUILT_IN_OPERANDS[name]
        if built_in.use.runs_daemons:  # its image is the agent's
            continue
        try:
            built_in.pod_template(policy.host_paths)
            images.resolve(enabled[name], built_in.image, "", {})
        except OperandError as error:
            hints = (converter.version_hint for converter in converters().values())
            hint = "".join(hints) if "version" in str(error) else ""
            yield f"Mend operands.{name}, which cannot run: {error}. {hint}".rstrip()
    for converter in converters().values():
        yield from (task for name, task in converter.operand_todo.items() if name in enabled)


def _objects(draft: Draft, namespace: str, *, with_policy: bool) -> list[dict[str, Any]]:
    """Return the draft as Kubernetes objects. The policy names the others, so it comes last."""

    def custom(kind: str, name: str, spec: Any) -> dict[str, Any]:
        return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}

    objects: list[dict[str, Any]] = []
    for name, data in draft.config_maps.items():
        metadata = {"name": name, "namespace": namespace}
        objects.append(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": dict(data)}
        )
    for name, rules in draft.profiles.items():
        spec = msgspec.json.decode(msgspec.json.encode(ProfileSpec(tuple(rules))))
        objects.append(custom("GPUProfile", name, spec))
    if with_policy:
        objects.append(custom("GPUPolicy", POLICY_NAME, draft.policy()))
    return objects
