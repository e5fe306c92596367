"""A simulated machine: the state of its current boot, its files, and the lock around both."""

import errno
import posixpath
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpusteward_lab.hardware import ground_truth
from gpusteward_lab.hardware.device_numbers import DeviceNumber, Majors, choose_majors
from gpusteward_lab.hardware.fault_injection import FaultInjector, PersistentFaults
from gpusteward_lab.hardware.faults import Fault, FaultError, FaultSpec, affected_gpus, parse_fault
from gpusteward_lab.hardware.file_tree import (
    CharDevice,
    File,
    FileTree,
    Folder,
    Inode,
    Link,
    os_error,
)
from gpusteward_lab.hardware.files import processes
from gpusteward_lab.hardware.files.build import build_tree
from gpusteward_lab.hardware.journal import Journal, Write
from gpusteward_lab.hardware.kernel import dev, gpu_nodes, mig, reset, vfio
from gpusteward_lab.hardware.kernel.inforom import Inforom
from gpusteward_lab.hardware.spec import MachineSpec, parse_node, stored_copy
from gpusteward_lab.hardware.state import BootState, Flavour, Gpu, OpenFile, Task
from gpusteward_lab.hardware.userspace import driver_container, startup

_LIVENESS_POLL_INTERVAL = 0.1


class Machine:
    """A machine with GPUs. Threads may share it: a change replaces `tree`, and never edits it."""

    boot: BootState
    launches: dict[int, int]  # kernels begun since the boot, by GPU index

    def __init__(
        self,
        spec: MachineSpec | str,
        *,
        faults: Iterable[FaultSpec | str] = (),
        shuffle: int | None = None,
        majors: Majors | None = None,
        state: Path | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Boot a machine.

        `faults` are there at every boot. `shuffle` seeds each order that a boot decides. `state` is
        a folder for what outlasts this object.

        All simulated time is read from `clock`, and a thread that the hardware blocks waits only in
        `lock.wait`. So a test can run a machine on virtual time.
        """
        self.clock = clock
        self.spec = stored_copy(state) or (parse_node(spec) if isinstance(spec, str) else spec)
        # Called with the tree after each change.
        self.watchers: list[Callable[[FileTree], None]] = []
        # Called before each change, to tell the machine what real processes have done meanwhile.
        self.sync_hooks: list[Callable[[], None]] = []
        # Called, without the lock, when a program of the machine has asked for a reboot.
        self.on_reboot_request: Callable[[], None] = self.reboot
        self.lock = threading.Condition()  # to be held while reading `boot`'s tables
        self._boot_faults = [parse_fault(f) if isinstance(f, str) else f for f in faults]
        self._shuffle = shuffle
        self._majors = majors or choose_majors()
        self._journal = Journal(state / "journal.jsonl" if state else None)
        self.inforom = Inforom(state / "inforom.json" if state else None)
        self._persistent_faults = PersistentFaults(state / "faults.json" if state else None)
        self._overrides: dict[str, Inode | None] = {}
        # All files but those of processes, which change far more often.
        self._base_tree: FileTree | None = None
        # The base tree, the open files, and the tree that was made of the two.
        self._tree: tuple[FileTree, tuple[OpenFile, ...], FileTree] | None = None
        self.reboot()

    @property
    def tree(self) -> FileTree:
        """The host's files as they are now. They are built at the first look after a change."""
        with self.lock:
            base = self._base_tree = self._base_tree or self._build_tree(self._overrides)
            files = self.boot.open_files
            if not self._tree or self._tree[0] is not base or self._tree[1] != files:
                self._tree = (base, files, processes.with_processes(base, files))
            return self._tree[2]

    @property
    def gpus(self) -> list[Gpu]:
        with self.lock:
            return self.boot.gpus

    @property
    def journal(self) -> list[Write]:
        """Every attempt so far to write to the hardware."""
        self._sync()
        return list(self._journal.writes)

    @contextmanager
    def changing(self) -> Iterator[BootState]:
        """Hold the lock while the caller changes the state, and then publish the change."""
        with self.lock:
            self.reap()
            self._sync()
            try:
                yield self.boot
            finally:
                self._injector.inject_deferred()
                self._publish()

    def reboot(self) -> None:
        with self.lock:
            self.boot = BootState(
                self.spec, self._majors, self._shuffle, self._wait_while, self.clock
            )
            self._injector = FaultInjector(self.boot, self, self._persistent_faults)
            self.launches = {gpu.index: 0 for gpu in self.gpus}
            mig.power_on(self.boot, self.inforom)
            startup.start(self.boot)
            self._injector.inject_at_boot(self._boot_faults)
            self._publish()

    def fault(self, name: str, gpu: int | None = None, clear: bool = False) -> None:
        """Inject or clear a fault on one GPU or, with None, on all. Raises FaultError."""
        with self.changing():
            self._injector.set(name, gpu, clear=clear)

    def log(self, line: str) -> None:
        """Add a message of the kernel's own to /dev/kmsg."""
        with self.lock:
            self.boot.log.print(line)

    def reset_gpu(self, gpu: Gpu | int) -> None:
        """Reset a GPU, even if it is in use. Raises OSError if the reset does not work."""
        with self.changing() as boot:
            reset.reset(boot, (boot.gpus[gpu] if isinstance(gpu, int) else gpu).address)

    def usable(self, index: int) -> bool:
        """Return whether a workload that is given this GPU's nodes would work now."""
        with self.lock:
            self._sync()
            return ground_truth.usable(self.boot, self.tree, self._gpu(index))

    def ground_truth(self) -> ground_truth.GroundTruth:
        """Return what is true of every GPU now, to compare with what the product reports."""
        with self.lock:
            writes, boot, tree = len(self.journal), self.boot, self.tree
            gpus = (
                ground_truth.of_gpu(boot, tree, gpu, self.launches[gpu.index]) for gpu in self.gpus
            )
            return ground_truth.GroundTruth(boot.id, writes, tuple(gpus))

    def override(self, path: str, content: str | bytes | Inode | None) -> None:
        """Replace what is at `path`, or with None remove it, until `restore` is called."""
        data = content.encode() if isinstance(content, str) else content
        overrides = {path: File(data) if isinstance(data, bytes) else data}
        with self.lock:
            tree = self._build_tree(self._overrides | overrides)
            self._overrides |= overrides
            self._publish(tree)

    def restore(self, path: str) -> None:
        with self.changing():
            self._overrides.pop(path, None)

    def has(self, fault: Fault, gpu: Gpu | None = None) -> bool:
        """Return whether `gpu` has the fault or, with no GPU given, whether any GPU has it."""
        return self.boot.has(fault, gpu)

    def consume_transient_fault(self, fault: Fault, gpu: Gpu) -> bool:
        """Return whether a transient fault fails this call, and clear it after its last failure."""
        with self.lock:
            return self._injector.consume_transient(fault, gpu)

    def block_while(self, fault: Fault, gpu: Gpu, alive: Callable[[], bool]) -> None:
        """Block the calling thread until the fault is cleared, or raise once its process died."""
        with self.lock:
            while self.has(fault, gpu):
                if not alive():
                    raise ProcessLookupError("the caller ended while the driver held it")
                self.lock.wait(_LIVENESS_POLL_INTERVAL)

    def count_launch(self, gpu: Gpu) -> None:
        with self.lock:
            self.launches[gpu.index] += 1

    def list_dir(self, path: str) -> list[str]:
        """Return the names in a folder, shuffled if the machine has a seed."""
        names = self.tree.names(path)
        if self._shuffle is not None:
            random.Random(f"{self._shuffle} {path}").shuffle(names)
        return names

    def record(self, path: str, data: str) -> None:
        """Add a write to the journal."""
        with self.lock:
            self._journal.record(Write(path, data))

    def write(self, path: str, data: bytes) -> None:
        """Write an attribute, which may block. The journal has the attempt, by its real path."""
        text = data.decode(errors="replace")
        with self.changing():
            node = None
            with suppress(OSError):
                path, node = self.tree.lookup(path)
            if not (path.startswith("/run/") or (isinstance(node, File) and node.selector)):
                self.record(path, text)
            node = self.tree.lookup(path)[1]
            if not isinstance(node, File) or not node.store:
                raise os_error(errno.EISDIR if isinstance(node, Folder) else errno.EACCES, path)
            if text:  # sysfs passes an empty write to no one
                node.store(text)

    def put_file(self, path: str, content: bytes | None) -> None:
        """Write an ordinary file under /run, or with None remove it, or a device node."""
        path = posixpath.normpath(path)
        if content is None and (dev.contains(path) or path in self.boot.dev):
            self.put_node(path, None)
            return
        if not path.startswith("/run/"):
            raise os_error(errno.EROFS, path)
        with self.changing() as boot:
            with suppress(FileNotFoundError):
                if isinstance(self.tree.lookup(path)[1], Folder):
                    raise os_error(errno.EISDIR, path)
            if content is None:
                boot.files.pop(path, None)
            else:
                boot.files[path] = content

    def put_node(self, path: str, node: CharDevice | Link | Folder | None) -> None:
        """Replace what is at a path in a /dev, or with None remove it. Devices are journaled."""
        with self.changing() as boot:
            if isinstance(node, CharDevice):
                self.record("mknod", f"{path} c {node.major} {node.minor}")
            with suppress(FileNotFoundError):
                existing = self.tree.lookup(path, follow=False)[1]
                if isinstance(existing, Folder) and (existing.entries or not node):
                    raise os_error(errno.ENOTEMPTY if node else errno.EISDIR, path)
            dev.put(boot, path, node)

    def start_driver(
        self,
        flavour: Flavour,
        *,
        version: str = "",
        digest: str = "",
        pod: str = "",
        rdma: bool = False,
    ) -> None:
        """Start NVIDIA's driver container, or its vGPU manager. Raises OSError if it fails.

        `digest` is its DRIVER_CONFIG_DIGEST, and `rdma` its GPU_DIRECT_RDMA_ENABLED.
        """
        options = f"version={version} digest={digest} pod={pod} rdma={str(rdma).lower()}"
        with self.changing() as boot:
            driver_container.command(boot, f"start {flavour} {options}")

    def reload_peermem(self, *, host_mofed: bool = False) -> None:
        """Do what the driver pod's sidecar does. Raises BlockingIOError while it would wait."""
        option = f"host-mofed={str(host_mofed).lower()}"
        with self.changing() as boot:
            driver_container.command(boot, f"reload_nvidia_peermem {option}")

    def stop_driver(self, *, killed: bool = False) -> None:
        """Stop the driver container.

        If it is killed, or if this raises OSError, its modules and its mount stay.
        """
        with self.changing() as boot:
            driver_container.command(boot, "kill" if killed else "stop")

    def start_process(self, name: str, *held: int | str, cgroup: str = "", memory: int = 0) -> int:
        """Start a process that keeps GPUs (by index) or device nodes open, and return its pid.

        With `memory`, it also computes, in that many bytes of each device.
        """
        with self.lock:
            nodes: dict[str, DeviceNumber] = {}
            for target in held:
                nodes |= self._nodes_of(target)
            task = Task(next(self.boot.pids), name, cgroup or f"/system.slice/{name}.service")
            try:
                for path, number in nodes.items():
                    self.open(OpenFile(task, path, number, memory=memory))
            except OSError:
                self.end_process(task.pid)
                raise
            return task.pid

    def end_process(self, pid: int) -> None:
        self.close(lambda file: file.task.pid == pid)

    def open(self, file: OpenFile) -> None:
        """Count a device as open. Raises OSError if it is a VFIO group that is open already."""
        with self.lock:
            self.reap()
            vfio.check_open(self.boot, file.number)
            if file.alive():
                self.boot.open_files += (file,)
            if file.memory:
                self._publish()

    def close(self, matches: Callable[[OpenFile], bool]) -> None:
        """Close every open file that `matches` accepts, and wake the threads that wait."""
        with self.lock:
            frees_memory = any(file.memory and matches(file) for file in self.boot.open_files)
            self.boot.close(matches)
            if frees_memory:
                self._publish()
            self.lock.notify_all()

    def reap(self) -> None:
        """Close the files of processes that have ended."""
        self.close(lambda file: not file.alive())

    def _nodes_of(self, held: int | str) -> dict[str, DeviceNumber]:
        """Return the device nodes of a GPU, given by index, or the one node at a path."""
        if isinstance(held, str):
            if not isinstance(node := self.tree.lookup(held)[1], CharDevice):
                raise FaultError(f"{held} is not a device node")
            return {held: DeviceNumber(node.major, node.minor)}
        gpu = self._gpu(held)
        if nodes := gpu_nodes.vm_nodes(self.boot, gpu) or gpu_nodes.compute_nodes(self.boot, gpu):
            return nodes
        raise FaultError(f"nothing can hold GPU {held}, because it has no device node now")

    def _gpu(self, index: int) -> Gpu:
        affected_gpus(Fault.HELD, index, [gpu.model for gpu in self.gpus])  # refuses a bad index
        return self.gpus[index]

    def _sync(self) -> None:
        with self.lock:
            for hook in self.sync_hooks:
                hook()

    def _wait_while(self, boot: BootState, blocked: Callable[[], object]) -> None:
        if blocked():
            self._publish()
        while blocked():
            self.lock.wait(_LIVENESS_POLL_INTERVAL)
            if boot is not self.boot:
                raise OSError(errno.EINTR, "the machine restarted")
            boot.close(lambda file: not file.alive())

    def _build_tree(self, overrides: dict[str, Inode | None]) -> FileTree:
        tree = build_tree(self.boot, self.boot.faults, self.lock)
        for path, node in overrides.items():
            if node is None:
                tree.remove(path)
            else:
                tree.add(path, node)
        return tree

    def _publish(self, tree: FileTree | None = None) -> None:
        """Replace or drop the cached files, and tell the watchers and the waiting threads."""
        self._base_tree = tree
        for watcher in self.watchers:
            watcher(self.tree)
        self.lock.notify_all()
