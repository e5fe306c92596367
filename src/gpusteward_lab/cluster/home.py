"""Where one lab keeps its state.

The home may hold other files, so the lab makes just two entries in it: the folder `cluster`, known
as ours by the record inside, and the link `kubeconfig` into that folder.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpusteward_lab.errors import LabError, UsageError

# A unix socket's whole path must fit 108 bytes, and nodes put theirs a few folders further down.
_LONGEST_DIRECT_PATH = 40
_KUBECONFIG = Path("cluster/kubeconfig")


class LabRecord(msgspec.Struct, frozen=True):
    """What was decided when the lab was started. It is written before anything else is made."""

    why_light: str | None
    cache: str
    programs: str  # the folder of kubectl, helm and the servers
    cgroups: list[str]
    borrowed_controllers: list[str]
    shortcut: str | None  # a short link to the `cluster` folder
    feature_gates: str = ""  # of every Kubernetes component, as the flag takes them


class NodeRecord(msgspec.Struct, frozen=True):
    """What a node was added with."""

    name: str
    hardware: str
    number: int  # names its folder and, on a full lab, its subnets
    faults: list[str]  # present at every boot
    taints: list[str]
    labels: dict[str, str]

    @property
    def service(self) -> str:
        return f"node {self.name}"


def default_home() -> Path:
    if configured := os.environ.get("GPUSTEWARD_LAB"):
        return Path(configured).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpusteward/lab"


@dataclass(frozen=True)
class Home:
    """The paths in a lab's folder, and the operations that create and remove them."""

    path: Path

    @property
    def cluster(self) -> Path:
        return self.path / "cluster"

    @property
    def kubeconfig(self) -> Path:
        return self.path / "kubeconfig"

    @property
    def logs(self) -> Path:
        return self.cluster / "logs"

    @property
    def pki(self) -> Path:
        return self.cluster / "pki"

    @property
    def memory(self) -> Path:
        """A tmpfs inside a full lab's namespaces, for what would be on the machines' disks."""
        return self.cluster / "memory"

    @property
    def images(self) -> Path:
        return self.cluster / "images.tar"

    @property
    def user_image(self) -> Path:
        """A user's own build of the operator, if the lab was given one."""
        return self.cluster / "given-image.tar"

    @property
    def driver_images(self) -> Path:
        return self.cluster / "driver-images.tar"

    @property
    def socket(self) -> Path:
        return self._short() / "lab.sock"

    def node_folder(self, number: int) -> Path:
        return self._short() / "nodes" / str(number)

    def node_socket(self, node: NodeRecord) -> Path:
        return self.node_folder(node.number) / "node.sock"

    def node_state(self, node: NodeRecord) -> Path:
        return self.node_folder(node.number) / "state"

    def hardware_socket(self, node: NodeRecord) -> Path:
        return self.node_folder(node.number) / "hardware.sock"

    def hardware_arguments(self, node: NodeRecord) -> list[str]:
        """Return the arguments of the program that simulates a node's hardware."""
        return [
            f"--name={node.name}",
            f"--spec={node.hardware}",
            f"--state={self.node_state(node)}",
            f"--control={self.hardware_socket(node)}",
            *(f"--fault={fault}" for fault in node.faults),
        ]

    def node_logs(self, name: str) -> Path:
        return self.logs / "nodes" / name

    def _short(self) -> Path:
        """Return a path to the `cluster` folder that is short enough for sockets."""
        record = self.record()
        return Path(record.shortcut) if record and record.shortcut else self.cluster

    def record(self) -> LabRecord | None:
        """Return the lab's record, or None if the home has no lab."""
        try:
            return msgspec.json.decode((self.cluster / "lab.json").read_bytes(), type=LabRecord)
        except (OSError, msgspec.DecodeError):
            return None

    def lock(self) -> int | None:
        """Return a descriptor that locks the home, or None while another process has the lock."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def check_vacant(self) -> None:
        """Raise UsageError if somebody else's files have the names of the lab's two entries."""
        for entry in (self.cluster, self.kubeconfig):
            if os.path.lexists(entry):
                raise UsageError(
                    f"{entry} is in the way and no lab made it: move it, "
                    "or set GPUSTEWARD_LAB to another folder"
                )

    def shortcut_for(self, lab_name: str) -> str | None:
        """Return where to put a short link to the `cluster` folder, if its path is too long."""
        if len(os.fsencode(self.cluster)) <= _LONGEST_DIRECT_PATH:
            return None
        return f"/tmp/{lab_name}"  # not $TMPDIR, which can be just as long

    def create(self, record: LabRecord) -> None:
        self.cluster.mkdir(mode=0o700)
        (self.cluster / "lab.json").write_bytes(msgspec.json.encode(record))
        for folder in (self.logs, self.pki, self.memory, self.cluster / "nodes"):
            folder.mkdir()
        self.kubeconfig.symlink_to(_KUBECONFIG)
        if record.shortcut:
            Path(record.shortcut).symlink_to(self.cluster)

    def remove(self, *, keep_logs: bool) -> None:
        """Delete what `create` made. The record goes last, so that this can be done again."""
        record = self.record()
        if not record:
            return
        links = {self.kubeconfig: _KUBECONFIG}
        if record.shortcut:
            links[Path(record.shortcut)] = self.cluster
        for link, target in links.items():
            if link.is_symlink() and link.readlink() == target:
                link.unlink()
        for entry in self.cluster.iterdir():
            if entry.name == "lab.json" or (keep_logs and entry == self.logs):
                continue
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if not keep_logs:
            shutil.rmtree(self.cluster)

    def nodes(self) -> dict[str, NodeRecord]:
        files = self.cluster.glob("nodes/*/node.json")
        nodes = (msgspec.json.decode(file.read_bytes(), type=NodeRecord) for file in files)
        return {node.name: node for node in sorted(nodes, key=lambda node: node.number)}

    def node(self, name: str) -> NodeRecord:
        nodes = self.nodes()
        if name not in nodes:
            raise UsageError(f"the lab has no node {name!r}; it has {', '.join(nodes) or 'none'}")
        return nodes[name]

    def claim_node_number(self, numbers: Iterable[int]) -> int:
        """Reserve the first free number, by creating its folder."""
        for number in numbers:
            with contextlib.suppress(FileExistsError):
                self.node_folder(number).mkdir()
                return number
        raise LabError("the lab has no addresses left for another full node; use --light")

    def save_node(self, node: NodeRecord) -> None:
        draft = self.node_folder(node.number) / "node.draft"
        self.node_state(node).mkdir()
        draft.write_bytes(msgspec.json.encode(node))
        draft.rename(draft.with_name("node.json"))
        self.node_logs(node.name).mkdir(parents=True, exist_ok=True)
