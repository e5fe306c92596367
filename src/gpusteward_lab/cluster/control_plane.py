"""Builds the command lines and credentials of the control plane's four programs."""

import contextlib
import json
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpusteward_lab.cluster import network, pki
from gpusteward_lab.cluster.home import Home
from gpusteward_lab.cluster.service_manager import Service
from gpusteward_lab.errors import UsageError
from gpusteward_lab.tools import pins

NAMESPACE = "gpusteward"
ETCD, API_SERVER = "etcd", "kube-apiserver"
CONTROLLERS = _MANAGER, _SCHEDULER = "kube-controller-manager", "kube-scheduler"

# Go's servers then collect garbage less often: more memory, and less of a small machine's CPU.
GO_ENV = {"GOGC": "300"}

_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": [f"system:serviceaccounts:{NAMESPACE}"]}],
}

# GKE's rule: a pod of these priority classes needs a ResourceQuota for them in its namespace.
_CRITICAL_PODS = {
    "scopeName": "PriorityClass",
    "operator": "In",
    "values": ["system-node-critical", "system-cluster-critical"],
}
_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "ResourceQuota",
            "configuration": {
                "apiVersion": "apiserver.config.k8s.io/v1",
                "kind": "ResourceQuotaConfiguration",
                "limitedResources": [{"resource": "pods", "matchScopes": [_CRITICAL_PODS]}],
            },
        }
    ],
}


@dataclass(frozen=True)
class Ports:
    """The ports that the API server and etcd listen on."""

    api: int
    etcd: int
    etcd_peer: int


# A full lab has a network to itself.
PRIVATE_PORTS = Ports(network.API_PORT, 2379, 2380)


def free_ports() -> Ports:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        return Ports(*(bound.getsockname()[1] for bound in sockets))


def authority(home: Home) -> pki.Identity:
    return pki.Identity(home.pki / "ca")


def administrator(home: Home) -> pki.Identity:
    return pki.Identity(home.pki / "admin")


def audit_log(home: Home) -> Path:
    return home.logs / "audit.log"


def create_credentials(home: Home, public_port: int) -> None:
    """Create the certificate authority, and an administrator with a kubeconfig."""
    ca = authority(home)
    pki.create_authority(ca)
    admin = pki.issue(ca, administrator(home).stem, "admin", "system:masters")
    pki.write_kubeconfig(home.cluster / "kubeconfig", _loopback(public_port), ca, admin)


def etcd(home: Home, program: Path, ports: Ports) -> Service:
    ca = authority(home)
    identity = pki.issue(ca, home.pki / "etcd", "etcd", hosts=["127.0.0.1"])
    flags: dict[str, object] = {
        "data-dir": home.memory / "etcd",
        "unsafe-no-fsync": "true",
        "listen-client-urls": _loopback(ports.etcd),
        "advertise-client-urls": _loopback(ports.etcd),
        "listen-peer-urls": _loopback(ports.etcd_peer),
        "initial-advertise-peer-urls": _loopback(ports.etcd_peer),
        "initial-cluster": f"default={_loopback(ports.etcd_peer)}",
        # A lone member elects itself after this long.
        "heartbeat-interval": 20,
        "election-timeout": 200,
    }
    # Other users of the machine can reach a light lab's ports.
    for side in ("", "peer-"):
        flags[f"{side}cert-file"] = identity.certificate
        flags[f"{side}key-file"] = identity.key
        flags[f"{side}trusted-ca-file"] = ca.certificate
        flags[f"{side}client-cert-auth"] = "true"
    return _service(home, program, flags, {"ETCD_UNSUPPORTED_ARCH": "arm64"})


def feature_gates(gates: Sequence[str]) -> str:
    """Return the value of --feature-gates. Of two settings for one gate, the later counts."""
    for gate in gates:
        if not re.fullmatch(r"\w+=(true|false)", gate):
            raise UsageError(f"a feature gate is NAME=true or NAME=false, and not {gate!r}")
    defaults = ["DRAPartitionableDevices=true"] if pins.has_dra() else []
    return ",".join((*defaults, *gates))


def api_server(home: Home, programs: Path, ports: Ports, gates: str, *, light: bool) -> Service:
    ca = authority(home)
    hosts = ["127.0.0.1", "localhost", network.API_ADDRESS, "kubernetes.default.svc"]
    identity = pki.issue(ca, home.pki / "kube-apiserver", "kube-apiserver", "system:masters", hosts)
    tokens = pki.issue(ca, home.pki / "service-accounts", "service-accounts")
    policy = home.cluster / "audit-policy.json"
    policy.write_text(json.dumps(_AUDIT_POLICY))
    admission = home.cluster / "admission.json"
    admission.write_text(json.dumps(_ADMISSION))
    flags: dict[str, object] = {
        "bind-address": "127.0.0.1" if light else "0.0.0.0",
        "advertise-address": "127.0.0.1" if light else network.API_ADDRESS,
        "endpoint-reconciler-type": "none" if light else "lease",
        "secure-port": ports.api,
        "service-cluster-ip-range": network.SERVICE_RANGE,
        "tls-cert-file": identity.certificate,
        "tls-private-key-file": identity.key,
        "client-ca-file": ca.certificate,
        "etcd-servers": _loopback(ports.etcd),
        "etcd-cafile": ca.certificate,
        "etcd-certfile": identity.certificate,
        "etcd-keyfile": identity.key,
        "kubelet-certificate-authority": ca.certificate,
        "kubelet-client-certificate": identity.certificate,
        "kubelet-client-key": identity.key,
        "kubelet-preferred-address-types": "InternalIP",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": tokens.certificate,
        "service-account-signing-key-file": tokens.key,
        "authorization-mode": "Node,RBAC",
        # OpenShift has the second on.
        "enable-admission-plugins": "NodeRestriction,OwnerReferencesPermissionEnforcement",
        "admission-control-config-file": admission,
        "allow-privileged": "true",
        "feature-gates": gates,
        "audit-policy-file": policy,
        "audit-log-path": audit_log(home),
        "audit-log-maxsize": 1024,
    }
    return _service(home, programs / API_SERVER, flags)


def controllers(home: Home, programs: Path, ports: Ports, gates: str) -> list[Service]:
    """Return the controller manager and the scheduler."""
    ca = authority(home)
    flags_by_name: dict[str, dict[str, object]] = {
        _MANAGER: {
            "use-service-account-credentials": "true",
            "root-ca-file": ca.certificate,
            "flex-volume-plugin-dir": home.memory / "volume-plugins",
            "kube-api-qps": 200,
            "kube-api-burst": 400,
        },
        _SCHEDULER: {"feature-gates": gates},
    }
    services = []
    for name, flags in flags_by_name.items():
        user = pki.issue(ca, home.pki / name, f"system:{name}")
        config = pki.write_kubeconfig(home.pki / f"{name}.conf", _loopback(ports.api), ca, user)
        shared = {"kubeconfig": config, "leader-elect": "false", "secure-port": 0}
        services.append(_service(home, programs / name, shared | flags))
    return services


def _loopback(port: int) -> str:
    return f"https://127.0.0.1:{port}"


def _service(
    home: Home, program: Path, flags: dict[str, object], env: dict[str, str] | None = None
) -> Service:
    argv = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    log = home.logs / f"{program.name}.log"
    return Service(program.name, argv, str(log), GO_ENV | (env or {}))
