"""Adds to the pod of one of NVIDIA's drivers what its recipe and its system call for. No I/O."""

import copy
from collections.abc import Iterable

from gpusteward.api.operand import Licensing
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands.agent import Gate
from gpusteward.controller.operands.driver_spec import (
    ConfigMaps,
    DriverSpec,
    is_nvidias_own,
    require_config_map,
)
from gpusteward.controller.operands.operating_systems import System
from gpusteward.vendors.common.pod_templates import Object, env_vars, under_root

_PARAMETERS = "module-parameters"
_SUSE = ("sles", "sl-micro")
# Where the image's package manager looks for repositories, and for certificates.
_FOLDERS = {
    **dict.fromkeys(
        ("ubuntu", "debian"), ("/etc/apt/sources.list.d", "/usr/local/share/ca-certificates")
    ),
    **dict.fromkeys(_SUSE, ("/etc/zypp/repos.d", "/etc/pki/trust/anchors")),
}
_RED_HAT_FOLDERS = ("/etc/yum.repos.d", "/etc/pki/ca-trust/extracted/pem")
# The kernel's headers are behind the host's subscription: its path, the container's, and the type.
_SUBSCRIPTIONS = {
    "rhel": (
        ("/etc/pki/entitlement", "/run/secrets/etc-pki-entitlement", "DirectoryOrCreate"),
        ("/etc/rhsm", "/run/secrets/rhsm", "DirectoryOrCreate"),
        ("/etc/yum.repos.d/redhat.repo", "/run/secrets/redhat.repo", "FileOrCreate"),
    ),
    **dict.fromkeys(
        _SUSE,
        (
            ("/etc/zypp/credentials.d", "/etc/zypp/credentials.d", "DirectoryOrCreate"),
            ("/etc/SUSEConnect", "/etc/SUSEConnect", "FileOrCreate"),
        ),
    ),
}


def environment(recipe: DriverSpec) -> list[Object]:
    values = {
        "KERNEL_MODULE_TYPE": recipe.module_type,
        "OPEN_KERNEL_MODULES_ENABLED": "true" * (recipe.module_type == "open"),  # older images
        "GPU_DIRECT_RDMA_ENABLED": "true" * recipe.peermem,
        "USE_HOST_MOFED": "true" * (recipe.peermem and recipe.network == "host"),
    }
    return env_vars({name: value for name, value in values.items() if value})


def fit(
    template: Object,
    recipe: DriverSpec,
    system: System,
    policy: PolicySpec,
    gate: Gate,
    config_maps: ConfigMaps,
) -> None:
    pod, paths = template["spec"], policy.host_paths
    if recipe.files:
        _add_parameters(template, recipe)
    if recipe.licensing:
        _add_licence(pod, recipe.licensing)
    if recipe.secret_env:
        pod["containers"][0]["envFrom"] = [{"secretRef": {"name": recipe.secret_env}}]
    for volume, name, folder in zip(
        ("repo-config", "cert-config"),
        (recipe.repositories, recipe.certificates),
        _FOLDERS.get(system.distribution, _RED_HAT_FOLDERS),
        strict=True,
    ):
        if name:
            files = (f"{folder}/{key}" for key in sorted(require_config_map(config_maps, name)))
            _add_files(pod, {"name": volume, "configMap": {"name": name}}, files)
    for number, (source, target, type) in enumerate(_from_host(recipe, system, policy)):
        name, path = f"host-{number}", under_root(paths.root_fs, source)
        pod["volumes"].append({"name": name, "hostPath": {"path": path, "type": type}})
        mount = {"name": name, "mountPath": target, "readOnly": True}
        pod["containers"][0]["volumeMounts"].append(mount)
    if recipe.network:  # The kubelet runs init containers again after a reboot.
        pod["initContainers"] = [gate.network_container(recipe.network)]
        pod["volumes"] += gate.network_volumes(paths)
    if recipe.peermem:
        pod["containers"].append(_peermem(pod["containers"][0]))


def _add_parameters(template: Object, recipe: DriverSpec) -> None:
    """The pod carries a copy, so that editing the ConfigMap reaches no node ahead of its turn."""
    items = []
    for file, text in sorted(recipe.files.items()):
        key = f"gpusteward.io/{file}"
        template["metadata"]["annotations"][key] = text
        items.append({"path": file, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    volume = {"name": _PARAMETERS, "downwardAPI": {"items": items}}
    _add_files(template["spec"], volume, (f"/drivers/{file}" for file in sorted(recipe.files)))


def _add_licence(pod: Object, licensing: Licensing) -> None:
    files = ["/drivers/gridd.conf"]
    if licensing.nls_enabled:
        files.append("/drivers/ClientConfigToken/client_configuration_token.tok")
    items = [dict.fromkeys(("key", "path"), each.rpartition("/")[2]) for each in files]
    if licensing.secret_name:
        source = {"secret": {"secretName": licensing.secret_name, "items": items}}
    else:
        source = {"configMap": {"name": licensing.config_map_name, "items": items}}
    _add_files(pod, {"name": "licensing-config", **source}, files)


def _add_files(pod: Object, volume: Object, paths: Iterable[str]) -> None:
    """One by one, since the image has files of its own in these folders."""
    pod["volumes"].append(volume)
    pod["containers"][0]["volumeMounts"] += [
        {
            "name": volume["name"],
            "mountPath": path,
            "subPath": path.rpartition("/")[2],
            "readOnly": True,
        }
        for path in paths
    ]


def _from_host(
    recipe: DriverSpec, system: System, policy: PolicySpec
) -> list[tuple[str, str, str]]:
    mounts = []
    if recipe.peermem and recipe.network == "host":  # nvidia-peermem is built against its sources
        mounts.append(("/usr/src", "/run/mellanox/drivers/usr/src", "DirectoryOrCreate"))
    if recipe.precompiled:
        if system.distribution in _SUSE:
            mounts.append(("/lib/modules", "/run/host/lib/modules", "Directory"))
    elif not recipe.repositories and is_nvidias_own(recipe.image, policy.operand_defaults.registry):
        mounts += _SUBSCRIPTIONS.get(system.distribution, ())
    return mounts


def _peermem(main: Object) -> Object:
    """A new network driver unloads nvidia-peermem. The probe then has this load it again."""
    probe = {
        "exec": {"command": ["nvidia-driver", "probe_nvidia_peermem"]},
        "periodSeconds": 10,
        "timeoutSeconds": 10,
    }
    shared = ("image", "imagePullPolicy", "command", "env", "resources", "securityContext")
    volumes = ("run-nvidia", "var-log", "dev-log", "mellanox", _PARAMETERS)
    return copy.deepcopy({key: main[key] for key in shared if key in main}) | {
        "name": "nvidia-peermem",
        "args": ["reload_nvidia_peermem"],
        "volumeMounts": [each for each in main["volumeMounts"] if each["name"] in volumes],
        "startupProbe": probe | {"failureThreshold": 180},
        "livenessProbe": probe | {"failureThreshold": 1},
    }
