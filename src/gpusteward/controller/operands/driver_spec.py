"""Derives a driver's DriverSpec from the policy, and a build from that for each system. No I/O.

The hash of the DriverSpec is the driver's revision. A build is one revision for one operating
system, and for one kernel if the driver is precompiled. Each build has its own DaemonSet.
"""

import re
from collections.abc import Callable, Mapping

from gpusteward.api.meta import Model
from gpusteward.api.operand import Operand, OperandConfig
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import images
from gpusteward.controller.operands.custom import custom_template
from gpusteward.controller.operands.operating_systems import System, has_os_suffix
from gpusteward.vendors.common.operands import DriverSpec, image_tag, short_hash
from gpusteward.vendors.common.pod_templates import ConfigMount, Object, OperandError
from gpusteward.vendors.registry import BUILT_IN_OPERANDS, MANIFESTS

Files = Mapping[str, str]  # a ConfigMap's data
ConfigMaps = Callable[[str], Files | None]  # looks one up by name

# These say where a pod runs and on what terms. A change of them makes no new revision.
_SCHEDULING_FIELDS = (
    "tolerations",
    "nodeSelector",
    "affinity",
    "priorityClassName",
    "imagePullSecrets",
)
_CONTAINER_SCHEDULING_FIELDS = ("resources", "imagePullPolicy")


class ConfigMissingError(OperandError):
    """A ConfigMap that a driver needs does not exist, or lacks a key."""


class BuildInfo(Model, frozen=True):
    """One build of a driver, as its DaemonSet's annotations describe it."""

    id: str
    revision: str = ""
    image: str = ""
    version: str = ""
    digest: str = ""
    os: str = ""  # empty: any
    kernel: str = ""  # likewise
    proven: int = 0  # 0: it has worked on no node yet. A later proof has a higher number.

    def fits(self, system: System) -> bool:
        return self.os in ("", system.os) and self.kernel in ("", system.kernel)


def driver_spec_of(
    name: str, policy: PolicySpec, environ: Mapping[str, str], config_maps: ConfigMaps
) -> DriverSpec:
    """Return the spec of a driver operand. Raises OperandError for settings that cannot work."""
    settings, built_in = policy.operands[name], BUILT_IN_OPERANDS.get(name)
    template, registry = settings.template or {}, policy.operand_defaults.registry
    default_image = built_in.image if built_in else custom_template(name, template).image
    image = images.resolve(settings, default_image, registry, environ)
    spec = DriverSpec(
        image=image,
        suffixed=_is_suffixed(settings, image, registry),
        precompiled=bool(settings.use_precompiled),
        args=settings.args,
        env=settings.env,
        files=_files(settings.config, built_in.config if built_in else None, config_maps),
        repositories=settings.repo_config.config_map_name if settings.repo_config else "",
        certificates=settings.cert_config.name if settings.cert_config else "",
        secret_env=settings.secret_env or "",
        template=None if built_in else _without_scheduling(template["spec"]),
        config=None if built_in else settings.config,
    )
    return built_in.driver_spec(spec, name, policy) if built_in and built_in.driver_spec else spec


def build_for(spec: DriverSpec, system: System) -> BuildInfo | None:
    """Return the spec's build for a system; None if the OS matters and is not known."""
    if spec.needs_os and not system.os:
        return None
    revision, kernel = spec.revision, system.kernel if spec.precompiled else ""
    suffix = (kernel, system.os) if spec.suffixed else ()
    digest = short_hash((revision, system.os, kernel))
    label = re.sub(r"[^a-z0-9]+", "-", system.os.lower())[:24].strip("-") or "linux"
    return BuildInfo(
        id=f"{label}-{digest[:10]}",
        revision=revision,
        image="-".join(filter(None, (spec.image, *suffix))),
        version=spec.driver_version,
        digest=digest,
        os=system.os,
        kernel=kernel,
    )


def is_os_tagged(image: str, registry: str) -> bool:
    """Whether this is a vendor's own driver image, or its mirror, which has a tag for each OS."""
    official = (name for vendor in MANIFESTS for name in vendor.os_tagged_images)
    return any(image.startswith(f"{images.with_registry(name, registry)}:") for name in official)


def require_config_map(config_maps: ConfigMaps, name: str) -> Files:
    """Return a ConfigMap's data, or raise ConfigMissingError."""
    if (data := config_maps(name)) is None:
        raise ConfigMissingError(f"there is no ConfigMap {name} in gpusteward's namespace")
    return data


def _is_suffixed(settings: Operand, image: str, registry: str) -> bool:
    tag = image_tag(image)
    if "@" in image or not tag:
        if settings.os_suffix:
            raise OperandError("osSuffix needs an image with a tag and no digest")
        return False
    if settings.os_suffix is not None:
        return settings.os_suffix
    by_default = settings.use_precompiled or (settings.version and is_os_tagged(image, registry))
    return bool(by_default) and not has_os_suffix(tag)


def _files(
    config: OperandConfig | None, mount: ConfigMount | None, config_maps: ConfigMaps
) -> dict[str, str]:
    """Return the files of its ConfigMap that a driver reads. A user's own driver reads all."""
    if not (config and config.name):
        return {}
    data = require_config_map(config_maps, config.name)
    if mount is None:
        return dict(data)
    files = {key: data[key] for key in mount.extra_files if key in data}
    if (key := mount.key_for(config)) in data:
        files[mount.file] = data[key]
    elif config.default or not files:
        raise ConfigMissingError(f"ConfigMap {config.name} has no key {key}")
    return files


def _without_scheduling(pod: Object) -> Object:
    def without(keys: tuple[str, ...], fields: Object) -> Object:
        return {key: value for key, value in fields.items() if key not in keys}

    return without(_SCHEDULING_FIELDS, pod) | {
        key: [without(_CONTAINER_SCHEDULING_FIELDS, container) for container in pod.get(key, ())]
        for key in ("containers", "initContainers")
    }
