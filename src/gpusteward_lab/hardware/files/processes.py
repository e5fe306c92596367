"""The folders in /proc of processes that have a simulated device open."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from gpusteward_lab.hardware.file_tree import CharDevice, FileTree, Folder, Inode, Link, attribute
from gpusteward_lab.hardware.state import OpenFile

_NAME_LENGTH = 15
_FIRST_DESCRIPTOR = 3
PID_NAMESPACE, INITIAL_PID_NAMESPACE = "/proc/1/ns/pid", Link(f"pid:[{0xEFFFFFFC}]")


def with_processes(tree: FileTree, files: Sequence[OpenFile]) -> FileTree:
    """Return the tree with a folder in /proc for each process that has one of these files.

    Where pods have a PID namespace to themselves, /proc leaves out the host's services.
    """
    sandboxed = False
    with suppress(OSError):  # a test may have damaged /proc
        sandboxed = tree.lookup(PID_NAMESPACE, follow=False)[1] != INITIAL_PID_NAMESPACE
    by_pid: dict[str, list[OpenFile]] = {}
    for file in files:
        if not (sandboxed and file.task.cgroup.startswith("/system.slice/")):
            by_pid.setdefault(str(file.task.pid), []).append(file)
    return tree.extended(
        "proc", {pid: Folder(partial(_process_files, opened)) for pid, opened in by_pid.items()}
    )


def _process_files(files: Sequence[OpenFile]) -> dict[str, Inode]:
    task, tree = files[0].task, FileTree(epoch="")
    tree.add("/comm", attribute(task.name[:_NAME_LENGTH]))
    tree.add("/cgroup", attribute(f"0::{task.cgroup}"))
    tree.add("/environ", attribute("".join(f"{variable}\0" for variable in task.environment)))
    ticks = int(task.started * os.sysconf("SC_CLK_TCK"))  # the 22nd field; the others are left 0
    stat = f"{task.pid} ({task.name[:_NAME_LENGTH]}) S {'0 ' * 18}{ticks}{' 0' * 30}"
    tree.add("/stat", attribute(stat))
    for descriptor, file in enumerate(files, _FIRST_DESCRIPTOR):
        tree.add(f"/fd/{descriptor}", Link(file.path))
        # The real `root` leads into the process's own mounts, which only the kernel can follow.
        tree.add(f"/root{file.path}", CharDevice(*file.number))
    return tree.folder("/").entries
