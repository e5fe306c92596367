"""The settings that make a driver another driver, and the builds that follow from them. No I/O.

A recipe holds only what the administrator has said, and nothing that gpusteward adds. Its hash
therefore stays the same from release to release.
"""

import hashlib
import re
from collections.abc import Callable, Mapping

import msgspec
from msgspec import field

from gpusteward.api.meta import Model
from gpusteward.api.operand import NVIDIA_DRIVER, Config, EnvVar, Licensing, Operand
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import images
from gpusteward.controller.operands.builtin import BUILT_INS
from gpusteward.controller.operands.custom import custom_blueprint
from gpusteward.controller.operands.operating_systems import System, has_os_suffix
from gpusteward.vendors.common.pod_templates import Object, OperandError

# The id of a DaemonSet from before there were builds. Its nodes have no build label.
ORIGINAL = "original"

Files = Mapping[str, str]
ConfigMaps = Callable[[str], Files | None]

_NVIDIAS_OWN = "nvcr.io/nvidia/driver"
_OTHER_MODULES = ("nvidia-uvm.conf", "nvidia-modeset.conf", "nvidia-peermem.conf")
_DRIVER_VERSION = re.compile(r"[3-9]\d\d(\.\d+){0,2}(?=-|$)")
# These say where a pod runs and on what terms, not what it is.
_OF_THE_POD = ("tolerations", "nodeSelector", "affinity", "priorityClassName", "imagePullSecrets")
_OF_A_CONTAINER = ("resources", "imagePullPolicy")


class ConfigMissingError(OperandError):
    pass


class DriverSpec(Model, frozen=True):
    """A new field needs a default, which is left out of the hash."""

    image: str  # before any suffix
    suffixed: bool = False
    precompiled: bool = False
    args: tuple[str, ...] = ()
    env: tuple[EnvVar, ...] = ()
    files: dict[str, str] = field(default_factory=dict)  # what it reads of `config`
    module_type: str = ""
    licensing: Licensing | None = None
    repositories: str = ""
    certificates: str = ""
    secret_env: str = ""
    network: str = ""  # with RDMA, where the network driver is: host or container
    peermem: bool = False
    template: Object | None = None  # of an operand that is not built in
    config: Config | None = None  # likewise

    @property
    def revision(self) -> str:
        return _hash(self)

    @property
    def needs_os(self) -> bool:
        return bool(self.suffixed or self.repositories or self.certificates)


class BuildInfo(Model, frozen=True):
    """What a build's DaemonSet says of itself."""

    id: str
    revision: str = ""
    image: str = ""
    version: str = ""
    digest: str = ""
    os: str = ""  # empty: any
    kernel: str = ""  # likewise
    proven: int = 0  # 0: not yet. A later proof has a higher number.

    def fits(self, system: System) -> bool:
        return self.os in ("", system.os) and self.kernel in ("", system.kernel)


def driver_spec_of(
    name: str, policy: PolicySpec, environ: Mapping[str, str], config_maps: ConfigMaps
) -> DriverSpec:
    given, built_in = policy.operands[name], BUILT_INS.get(name)
    default = built_in.image if built_in else custom_blueprint(name, given.template or {}).image
    image = images.resolve(given, default, policy.operand_defaults.registry, environ)
    rdma, licensing = policy.nvidia.rdma, given.licensing_config or Licensing()
    with_rdma = rdma.enabled and name == NVIDIA_DRIVER
    return DriverSpec(
        image=image,
        suffixed=_is_suffixed(given, image, policy.operand_defaults.registry),
        precompiled=bool(given.use_precompiled),
        args=given.args,
        env=given.env,
        files=_files(name, given.config or Config(), config_maps),
        module_type=(given.kernel_module_type or "").removeprefix("auto"),
        licensing=licensing if licensing.secret_name or licensing.config_map_name else None,
        repositories=given.repo_config.config_map_name if given.repo_config else "",
        certificates=given.cert_config.name if given.cert_config else "",
        secret_env=given.secret_env or "",
        network=("host" if rdma.use_host_mofed else "container") if with_rdma else "",
        peermem=with_rdma and rdma.method != "dmabuf",
        template=None if built_in else _essence((given.template or {})["spec"]),
        config=None if built_in else given.config,
    )


def build_for(recipe: DriverSpec, system: System) -> BuildInfo | None:
    """Return None if the recipe depends on the operating system, and that is not known."""
    if recipe.needs_os and not system.os:
        return None
    revision, kernel = recipe.revision, system.kernel if recipe.precompiled else ""
    suffix = (kernel, system.os) if recipe.suffixed else ()
    digest = _hash((revision, system.os, kernel))
    label = re.sub(r"[^a-z0-9]+", "-", system.os.lower())[:24].strip("-") or "linux"
    version = _DRIVER_VERSION.match(_tag(recipe.image)) if recipe.template is None else None
    return BuildInfo(
        id=f"{label}-{digest[:10]}",
        revision=revision,
        image="-".join(filter(None, (recipe.image, *suffix))),
        version=version[0] if version else "",
        digest=digest,
        os=system.os,
        kernel=kernel,
    )


def original_of(recipe: DriverSpec) -> BuildInfo:
    """It has no version, since its pods may be older than its template."""
    revision = recipe.revision
    return BuildInfo(ORIGINAL, revision, recipe.image, digest=_hash((revision, ORIGINAL)))


def is_nvidias_own(image: str, registry: str) -> bool:
    return image.startswith(f"{images.with_registry(_NVIDIAS_OWN, registry)}:")


def require_config_map(config_maps: ConfigMaps, name: str) -> Files:
    if (found := config_maps(name)) is None:
        raise ConfigMissingError(f"there is no ConfigMap {name} in gpusteward's namespace")
    return found


def _is_suffixed(given: Operand, image: str, registry: str) -> bool:
    if "@" in image or not _tag(image):
        if given.os_suffix:
            raise OperandError("osSuffix needs an image with a tag and no digest")
        return False
    if given.os_suffix is not None:
        return given.os_suffix
    customary = given.use_precompiled or (given.version and is_nvidias_own(image, registry))
    return bool(customary) and not has_os_suffix(_tag(image))


def _files(name: str, config: Config, config_maps: ConfigMaps) -> dict[str, str]:
    if not config.name:
        return {}
    found = require_config_map(config_maps, config.name)
    if not (slot := BUILT_INS[name].config if name in BUILT_INS else None):
        return dict(found)
    files = {key: found[key] for key in _OTHER_MODULES if key in found and name == NVIDIA_DRIVER}
    if (key := slot.key_for(config)) in found:
        files[slot.file] = found[key]
    elif config.default or not files:
        raise ConfigMissingError(f"ConfigMap {config.name} has no key {key}")
    return files


def _essence(pod: Object) -> Object:
    def without(keys: tuple[str, ...], whole: Object) -> Object:
        return {key: value for key, value in whole.items() if key not in keys}

    return without(_OF_THE_POD, pod) | {
        key: [without(_OF_A_CONTAINER, each) for each in pod.get(key, ())]
        for key in ("containers", "initContainers")
    }


def _tag(image: str) -> str:
    return image.partition("@")[0].rpartition("/")[2].partition(":")[2]


def _hash(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
