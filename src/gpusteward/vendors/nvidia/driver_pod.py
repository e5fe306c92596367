"""The settings that only NVIDIA's drivers have, and what they add to a driver's pod. No I/O."""

import copy
import re
from collections.abc import Iterable, Mapping

from msgspec import structs

from gpusteward.api.operand import NVIDIA_DRIVER, Licensing
from gpusteward.api.policy import PolicySpec
from gpusteward.vendors.common.operands import DriverPodContext, DriverSpec
from gpusteward.vendors.common.pod_templates import Object, env_vars, under_root

_VERSION_IN_TAG = re.compile(r"[3-9]\d\d(\.\d+){0,2}(?=-|$)")
_PARAMETERS_VOLUME = "module-parameters"
_SUSE = ("sles", "sl-micro")
# Where the image's package manager looks for repositories, and for certificates.
_PACKAGE_FOLDERS = {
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
# The host's folders in which the gate looks for the network's driver, and their hostPath types.
_NETWORK_FOLDERS = {
    "sys": ("/sys", "Directory"),
    "network": ("/run/mellanox/drivers", "DirectoryOrCreate"),
}


class NvidiaDriverSpec(DriverSpec, frozen=True):
    """The DriverSpec of the GPU driver or the vGPU manager. These fields' names are hashed too."""

    module_type: str = ""
    licensing: Licensing | None = None
    network: str = ""  # with RDMA, where the network's driver is: host or container
    peermem: bool = False

    @property
    def driver_version(self) -> str:
        version = _VERSION_IN_TAG.match(self.tag)
        return version[0] if version else ""

    def vendor_env(self) -> list[Object]:
        values = {
            "KERNEL_MODULE_TYPE": self.module_type,
            "OPEN_KERNEL_MODULES_ENABLED": "true" * (self.module_type == "open"),  # older images
            "GPU_DIRECT_RDMA_ENABLED": "true" * self.peermem,
            "USE_HOST_MOFED": "true" * (self.peermem and self.network == "host"),
        }
        return env_vars({name: value for name, value in values.items() if value})

    def extend_pod(self, template: Object, context: DriverPodContext) -> None:
        pod = template["spec"]
        main = pod["containers"][0]
        if self.files:
            _add_module_parameters(template, self.files)
        if self.licensing:
            _add_licence(pod, self.licensing)
        if self.secret_env:
            main["envFrom"] = [{"secretRef": {"name": self.secret_env}}]
        for volume, config_map, folder in zip(
            ("repo-config", "cert-config"),
            (self.repositories, self.certificates),
            _PACKAGE_FOLDERS.get(context.distribution, _RED_HAT_FOLDERS),
            strict=True,
        ):
            if config_map:
                files = (f"{folder}/{key}" for key in sorted(context.config_maps[config_map]))
                _mount_files(pod, {"name": volume, "configMap": {"name": config_map}}, files)
        for number, (source, target, type) in enumerate(self._host_paths(context)):
            name, path = f"host-{number}", under_root(context.paths.root_fs, source)
            pod["volumes"].append({"name": name, "hostPath": {"path": path, "type": type}})
            main["volumeMounts"].append({"name": name, "mountPath": target, "readOnly": True})
        if self.network:
            _add_network_gate(pod, self.network, context)
        if self.peermem:
            pod["containers"].append(_peermem_container(main))

    def _host_paths(self, context: DriverPodContext) -> list[tuple[str, str, str]]:
        """Return what the modules need of the host: its path, the container's, and the type."""
        paths = []
        if self.peermem and self.network == "host":  # nvidia-peermem is built against its sources
            paths.append(("/usr/src", "/run/mellanox/drivers/usr/src", "DirectoryOrCreate"))
        if self.precompiled:
            if context.distribution in _SUSE:
                paths.append(("/lib/modules", "/run/host/lib/modules", "Directory"))
        elif context.official_image and not self.repositories:
            paths += _SUBSCRIPTIONS.get(context.distribution, ())
        return paths


def with_nvidia_settings(spec: DriverSpec, name: str, policy: PolicySpec) -> NvidiaDriverSpec:
    """Return the spec of the operand `name`, completed with the settings that are NVIDIA's."""
    settings, rdma = policy.operands[name], policy.nvidia.rdma
    licensing = settings.licensing_config or Licensing()
    uses_rdma = rdma.enabled and name == NVIDIA_DRIVER
    return NvidiaDriverSpec(
        **structs.asdict(spec),
        module_type=(settings.kernel_module_type or "").removeprefix("auto"),
        licensing=licensing if licensing.secret_name or licensing.config_map_name else None,
        network=("host" if rdma.use_host_mofed else "container") if uses_rdma else "",
        peermem=uses_rdma and rdma.method != "dmabuf",
    )


def _add_module_parameters(template: Object, files: Mapping[str, str]) -> None:
    """Copy the files into annotations, and mount those.

    If the pod mounted the ConfigMap, an edit would reach every node ahead of the rollout.
    """
    items = []
    for file, text in sorted(files.items()):
        key = f"gpusteward.io/{file}"
        template["metadata"]["annotations"][key] = text
        items.append({"path": file, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}})
    volume = {"name": _PARAMETERS_VOLUME, "downwardAPI": {"items": items}}
    _mount_files(template["spec"], volume, (f"/drivers/{file}" for file in sorted(files)))


def _add_licence(pod: Object, licensing: Licensing) -> None:
    paths = ["/drivers/gridd.conf"]
    if licensing.nls_enabled:
        paths.append("/drivers/ClientConfigToken/client_configuration_token.tok")
    items = [dict.fromkeys(("key", "path"), path.rpartition("/")[2]) for path in paths]
    if licensing.secret_name:
        source = {"secret": {"secretName": licensing.secret_name, "items": items}}
    else:
        source = {"configMap": {"name": licensing.config_map_name, "items": items}}
    _mount_files(pod, {"name": "licensing-config", **source}, paths)


def _mount_files(pod: Object, volume: Object, paths: Iterable[str]) -> None:
    """Mount a volume's files one by one, since the image has its own files in these folders."""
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


def _add_network_gate(pod: Object, network: str, context: DriverPodContext) -> None:
    """Wait for the network's driver in an init container, which runs again after each reboot."""
    mounts = []
    for suffix, (path, type) in _NETWORK_FOLDERS.items():
        name, source = f"{context.gate['name']}-{suffix}", under_root(context.paths.root_fs, path)
        pod["volumes"].append({"name": name, "hostPath": {"path": source, "type": type}})
        mounts.append({"name": name, "mountPath": f"/host{path}", "readOnly": True})
    args = ["gate", f"--network={network}", "--root=/host"]
    pod["initContainers"] = [context.gate | {"args": args, "volumeMounts": mounts}]


def _peermem_container(main: Object) -> Object:
    """Return the sidecar that loads nvidia-peermem.

    A new network driver unloads that module. The probe then fails, and the restart loads it again.
    """
    probe = {
        "exec": {"command": ["nvidia-driver", "probe_nvidia_peermem"]},
        "periodSeconds": 10,
        "timeoutSeconds": 10,
    }
    shared = ("image", "imagePullPolicy", "command", "env", "resources", "securityContext")
    volumes = ("run-nvidia", "var-log", "dev-log", "mellanox", _PARAMETERS_VOLUME)
    return copy.deepcopy({key: main[key] for key in shared if key in main}) | {
        "name": "nvidia-peermem",
        "args": ["reload_nvidia_peermem"],
        "volumeMounts": [mount for mount in main["volumeMounts"] if mount["name"] in volumes],
        "startupProbe": probe | {"failureThreshold": 180},
        "livenessProbe": probe | {"failureThreshold": 1},
    }
