"""The steps from an empty home to a control plane that answers."""

import contextlib
import secrets
import socket
from pathlib import Path

from gpusteward_lab.cluster import cgroups, control_plane, lifetime, service_manager
from gpusteward_lab.cluster.home import Home, LabRecord
from gpusteward_lab.cluster.waiter import ClusterWaiter
from gpusteward_lab.tools import conda, debian, pins
from gpusteward_lab.tools.cache import Cache


def fetch_etcd(cache: Cache, *, light: bool) -> Path:
    """Return etcd: Debian's, which is newer, or else conda-forge's, which runs anywhere."""
    if not light and (debian.is_cached(cache, "etcd-server") or debian.mirror()):
        return debian.programs(cache, "etcd-server") / "etcd"
    return conda.environment(cache, "etcd") / "bin/etcd"


def new_record(home: Home, cache: Cache, why_light: str | None, gates: str) -> LabRecord:
    """Fetch Kubernetes, and choose the new lab's cgroups and paths."""
    name = f"gpusteward-lab-{secrets.token_hex(4)}"
    return LabRecord(
        why_light=why_light,
        cache=str(cache.root),
        programs=str(conda.environment(cache, pins.kubernetes_environment()) / "bin"),
        cgroups=[]
        if why_light
        else [str(hierarchy.base / name) for hierarchy in cgroups.hierarchies()],
        borrowed_controllers=[] if why_light else cgroups.controllers_to_borrow(),
        shortcut=home.shortcut_for(name),
        feature_gates=gates,
    )


def start_supervisor(home: Home, record: LabRecord, lock: int) -> tuple[int, control_plane.Ports]:
    """Create the home and start the supervisor. Return the owner's pipe, and the ports to use."""
    home.create(record)
    with contextlib.ExitStack() as stack:
        if record.why_light:
            listener, ports = None, control_plane.free_ports()
        else:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            ports = control_plane.PRIVATE_PORTS
        control_plane.create_credentials(home, listener.getsockname()[1] if listener else ports.api)
        return lifetime.start(home, lock, listener), ports


def start_control_plane(
    home: Home, record: LabRecord, etcd: Path, ports: control_plane.Ports
) -> None:
    """Start etcd and the API server, and once that is ready the controllers."""

    def start(*programs: service_manager.Service) -> None:
        for program in programs:
            service_manager.send(home.socket, service_manager.Start(program))

    lifetime.wait_started(home)
    programs, waiter, gates = Path(record.programs), ClusterWaiter(home), record.feature_gates
    start(
        control_plane.etcd(home, etcd, ports),
        control_plane.api_server(home, programs, ports, gates, light=bool(record.why_light)),
    )
    waiter.until_answers("/readyz", "the API server is not ready")
    start(*control_plane.controllers(home, programs, ports, gates))
