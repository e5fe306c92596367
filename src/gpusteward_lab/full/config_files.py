"""The configuration files of a full node, as values."""

import json
from pathlib import Path
from typing import Any

from gpusteward_lab.cluster import network, pki
from gpusteward_lab.cluster.registration import parse_taint
from gpusteward_lab.full.boot_config import HOST_ROOT, KERNEL_DIR, RUNTIME_SOCKET, SHOWN_FOLDERS
from gpusteward_lab.images.catalog import PAUSE

BASE_SPEC = "/etc/containerd/base-spec.json"
# Not the usual folder, where the machine may have networks of its own.
CNI_DIR = "/etc/containerd/net.d"


def containerd_2(runtime: Path) -> str:
    """Return containerd 2's configuration. CDI is left on by default, as on a stock node."""
    cri = 'plugins."io.containerd.cri.v1.runtime"'
    return f"""\
version = 3
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.erofs",
  "io.containerd.snapshotter.v1.zfs",
]

# It would start the machine's own plugins.
[plugins."io.containerd.nri.v1.nri"]
disable = true

[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{PAUSE}"

[{cri}]
restrict_oom_score_adj = true
# A profile would be loaded into the machine's kernel, and stay there.
disable_apparmor = true

[{cri}.cni]
bin_dirs = [{json.dumps(str(runtime / "lib/cni"), ensure_ascii=False)}]
conf_dir = "{CNI_DIR}"

[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{BASE_SPEC}"
"""


def containerd_1(runtime: Path) -> str:
    """Return containerd 1.7's configuration, with CDI enabled."""
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    return f"""\
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]

[{cri}]
sandbox_image = "{PAUSE}"
enable_cdi = true
cdi_spec_dirs = ["/var/run/cdi"]
restrict_oom_score_adj = true
# A profile would be loaded into the machine's kernel, and stay there.
disable_apparmor = true

[{cri}.cni]
bin_dir = {json.dumps(str(runtime / "lib/cni"), ensure_ascii=False)}
conf_dir = "{CNI_DIR}"

[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{BASE_SPEC}"
"""


def base_spec(default: dict[str, Any]) -> dict[str, Any]:
    """Change containerd's default spec so that every container sees the simulated kernel."""
    # Those two are the defaults of `ctr`, which a pod does not get.
    process = default["process"] | {"rlimits": [], "noNewPrivileges": False}
    binds = {
        KERNEL_DIR: KERNEL_DIR,
        "/etc/ld.so.preload": f"{KERNEL_DIR}/ld.so.preload",
        "/sys/module": f"{HOST_ROOT}/sys/module",  # where a driver pod's probe looks
        # For the stand-in images. The device cgroup still decides which nodes open.
        **{f"{KERNEL_DIR}/{name}": f"{HOST_ROOT}/{name}" for name in SHOWN_FOLDERS},
    }
    mounts = [mount for mount in default["mounts"] if mount["destination"] != "/run"] + [
        {"destination": inside, "source": source, "type": "bind", "options": ["bind", "ro"]}
        for inside, source in binds.items()
    ]
    return default | {"process": process, "mounts": mounts}


def cni(number: int) -> dict[str, Any]:
    """Return the pod network of the node with this number."""
    addresses = {
        "type": "host-local",
        "subnet": network.subnets(number).pods,
        "routes": [{"dst": "0.0.0.0/0"}],
        "dataDir": "/run/cni/networks",
    }
    return {"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": addresses}]}


def kubelet(authority: pki.Identity, identity: pki.Identity, taints: list[str]) -> dict[str, Any]:
    """Return the kubelet's configuration."""
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(authority.certificate)}},
        "tlsCertFile": str(identity.certificate),
        "tlsPrivateKeyFile": str(identity.key),
        "containerRuntimeEndpoint": f"unix://{RUNTIME_SOCKET}",
        "registerWithTaints": [parse_taint(taint) for taint in taints],
        "cgroupDriver": "cgroupfs",
        "clusterDNS": [network.DNS_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "failCgroupV1": False,  # true by default from 1.35
        # The machine's free space is not the node's concern, and no image could be pulled again.
        "evictionHard": {},
        "imageGCHighThresholdPercent": 100,
    }
