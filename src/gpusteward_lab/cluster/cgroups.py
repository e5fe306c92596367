"""The lab's own cgroups: one for the lab, and below it one for each full node.

A node sees its cgroup as the root of a cgroup namespace, so that its kubelet and runc can neither
find nor change any other.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpusteward_lab import linux
from gpusteward_lab.cluster.polling import wait

ROOT = Path("/sys/fs/cgroup")

_KUBELET_CONTROLLERS = ("cpu", "memory", "pids")


@dataclass(frozen=True)
class Hierarchy:
    """One mounted cgroup hierarchy."""

    mount: Path
    controllers: str  # as mount options; empty for cgroup v2
    base: Path  # where the lab's cgroup goes


def parse(mounts: str, memberships: str) -> list[Hierarchy]:
    """Read the hierarchies from the text of /proc/self/mounts and /proc/self/cgroup."""
    paths = dict(line.split(":", 2)[1:] for line in memberships.splitlines())
    by_mount: dict[str, Hierarchy] = {}
    for line in mounts.splitlines():
        _, mount_point, kind, options, *_ = line.split()
        mount = Path(mount_point)
        if ROOT not in (mount, mount.parent):
            continue
        if kind == "cgroup2":
            # A v2 cgroup with processes cannot have children that use controllers.
            by_mount[mount_point] = Hierarchy(mount, "", mount)
        for controllers, path in paths.items():
            if kind == "cgroup" and set(controllers.split(",")) <= set(options.split(",")):
                # Below the caller's own, so that its limits hold for the lab too. A container
                # may be shown that very cgroup as the root.
                below = mount / path.lstrip("/")
                by_mount[mount_point] = Hierarchy(
                    mount, controllers, below if below.is_dir() else mount
                )
    return list(by_mount.values())


def hierarchies() -> list[Hierarchy]:
    return parse(Path("/proc/self/mounts").read_text(), Path("/proc/self/cgroup").read_text())


def _is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def controllers_to_borrow() -> list[str]:
    """Return the controllers that a kubelet needs and that the v2 root does not delegate yet."""
    enabled = (
        (ROOT / "cgroup.subtree_control").read_text().split() if _is_v2() else _KUBELET_CONTROLLERS
    )
    return [name for name in _KUBELET_CONTROLLERS if name not in enabled]


def why_unusable() -> str | None:
    """Return why full nodes cannot use this machine's cgroups, or None if they can."""
    mounted = hierarchies()
    if not mounted or not all(os.access(hierarchy.base, os.W_OK) for hierarchy in mounted):
        return f"{ROOT} is not writable"
    if _is_v2():
        offered = (ROOT / "cgroup.controllers").read_text().split()
    else:
        offered = [name for hierarchy in mounted for name in hierarchy.controllers.split(",")]
    if missing := [name for name in _KUBELET_CONTROLLERS if name not in offered]:
        return f"the kernel offers no {missing[0]} cgroup controller"
    is_a_container_root = (ROOT / "cgroup.type").exists()
    if is_a_container_root and controllers_to_borrow() and (ROOT / "cgroup.procs").read_text():
        return "this container's cgroup does not delegate its controllers"
    return None


def _set_subtree_control(cgroup: Path, sign: str, controllers: Sequence[str]) -> None:
    for name in controllers:
        (cgroup / "cgroup.subtree_control").write_text(sign + name)


def _make(cgroup: Path) -> None:
    cgroup.mkdir(exist_ok=True)
    if not (cgroup / "cgroup.controllers").exists():
        # A v1 cpuset starts empty, and takes no process until it is filled.
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / name).exists():
                (cgroup / name).write_text((cgroup.parent / name).read_text())


def _delegate(cgroup: Path) -> None:
    """Enable all of a v2 cgroup's controllers for its children."""
    if _is_v2():
        _set_subtree_control(cgroup, "+", (cgroup / "cgroup.controllers").read_text().split())


def create(cgroups: Sequence[Path], borrowed: Sequence[str] = ()) -> None:
    """Create these cgroups, after enabling the borrowed controllers at the root."""
    _set_subtree_control(ROOT, "+", borrowed)
    for cgroup in cgroups:
        _make(cgroup)
        _delegate(cgroup)


def remove(cgroups: Sequence[Path], borrowed: Sequence[str] = ()) -> None:
    """Remove these cgroups and those below, once the processes that are dying in them are gone."""

    def remaining() -> str | None:
        for cgroup in cgroups:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return next((f"cgroup {path} is still in use" for path in cgroups if path.exists()), None)

    wait(remaining, 30, interval=0.05)
    with contextlib.suppress(OSError):  # refused if another lab has come to use them
        _set_subtree_control(ROOT, "-", borrowed)


def enter_as_root(cgroups: Sequence[Path]) -> None:
    """Move into new cgroups and mount them as the only ones. Needs a private mount namespace."""
    mounted = hierarchies()
    aliases = {entry: entry.readlink() for entry in ROOT.iterdir() if entry.is_symlink()}
    for cgroup in cgroups:
        _make(cgroup)
        (cgroup / "cgroup.procs").write_text("0")
    linux.unshare(linux.NEW_CGROUP)
    # The kubelet reads the mount table, so the machine's mounts must go, not just be covered.
    linux.detach(ROOT)
    if all(hierarchy.mount != ROOT for hierarchy in mounted):
        linux.mount_tmpfs(ROOT)
        for alias, target in aliases.items():
            alias.symlink_to(target)
    for hierarchy in mounted:
        hierarchy.mount.mkdir(exist_ok=True)
        kind = "cgroup" if hierarchy.controllers else "cgroup2"
        linux.mount(kind, hierarchy.mount, kind, options=hierarchy.controllers)
        _make(hierarchy.mount / "system")
        (hierarchy.mount / "system/cgroup.procs").write_text("0")
    _delegate(ROOT)
