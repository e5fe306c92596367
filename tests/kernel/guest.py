"""Run this folder's tests on a real kernel: python -m tests.kernel.guest [PYTEST_ARGUMENT]...

QEMU emulates the machine, so neither root nor KVM is needed. The tests run there as the agent does
in its container: with this machine's files as their image, and the guest's own root at /host.
The guest is a small Debian, with systemd on cgroup v2.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from subprocess import PIPE, STDOUT

from gpusteward_lab.errors import LabError
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import debian
from gpusteward_lab.tools.cache import Cache, default_root

HERE = Path(__file__).resolve().parent
DEADLINE = 1200
# Programs of the lab's cache, which the guest has under /opt.
PROGRAMS = ("containerd-2",)
KERNEL_ARGUMENTS = (
    "console=ttyS0 loglevel=3 panic=-1 intel_iommu=on gpusteward.guest "
    "systemd.show_status=error systemd.crash_action=poweroff"
)

# QEMU has no GPU with SR-IOV or sound, but to VFIO one PCI function is like another.
DEVICES = (
    "intel-iommu,intremap=on",
    # 01:00.0 and .1: a card with an audio function
    "pcie-root-port,id=card,chassis=1,addr=2",
    "e1000e,bus=card,addr=0.0,multifunction=on,romfile=",
    "ich9-intel-hda,bus=card,addr=0.1",
    # 02:00.0: a card with SR-IOV
    "pcie-root-port,id=divisible,chassis=2,addr=3",
    "igb,bus=divisible,romfile=",
    # 03:01.0 and 03:02.0: two cards behind a bridge that cannot keep them apart
    "pcie-pci-bridge,id=crowded,addr=4",
    "e1000,bus=crowded,addr=1,romfile=",
    "e1000,bus=crowded,addr=2,romfile=",
)


def program(root: Path, name: str) -> list[str]:
    """A program of the guest's root runs here too, given that root's own libraries."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2"
    return [str(loader), "--library-path", str(libraries), str(root / "usr" / name)]


def release(root: Path) -> str:
    return next(root.glob("usr/lib/modules/*")).name


def index_modules(root: Path) -> None:
    run([*program(root, "sbin/depmod"), "--basedir", root, release(root)])


def make_initramfs(cache: Cache, root: Path, command: list[str], file: Path) -> None:
    busybox = debian.programs(cache, "busybox-static") / "busybox"
    folder = file.with_suffix(".d")
    (folder / "modules").mkdir(parents=True)
    shutil.copy(busybox, folder)
    for name in ("init", "container", "tests.service"):
        shutil.copy(HERE / name, folder)
    (folder / "opt").mkdir()
    for name in PROGRAMS:
        (folder / "opt" / name).symlink_to(f"/machine{debian.programs(cache, name)}")
    (folder / "command").write_text(f"cd {shlex.quote(os.getcwd())} && {shlex.join(command)}\n")
    modprobe = [*program(root, "sbin/modprobe"), "-C/dev/null", "-d", root, "-S", release(root)]
    modules = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
    needed = run([*modprobe, "--show-depends", "--all", *modules])
    for order, module in enumerate(dict.fromkeys(re.findall(r"(?m)^insmod (.*?) *$", needed))):
        shutil.copy(module, folder / f"modules/{order:02}.ko.xz")
    names = "\n".join(str(path.relative_to(folder)) for path in sorted(folder.rglob("*")))
    run([busybox, "cpio", "-o", "-Hnewc", "-F", file], cwd=folder, input=names)


def boot(root: Path, initramfs: Path) -> bool:
    """Run the guest to its end. Return whether that was a restart by its kernel."""
    shared = "local,security_model=none,readonly=on,multidevs=remap"
    options = {
        "-machine": "q35,kernel-irqchip=split",
        "-accel": "tcg",
        "-m": "2G",
        "-display": "none",
        "-serial": "file:/dev/stdout",
        "-bios": root / "usr/share/seabios/bios-256k.bin",
        "-L": root / "usr/share/qemu",
        "-kernel": root / f"boot/vmlinuz-{release(root)}",
        "-initrd": initramfs,
        "-append": KERNEL_ARGUMENTS,
    }
    argv = [*program(root, "bin/qemu-system-x86_64"), "-nodefaults", "-no-reboot"]
    argv += [str(word) for option in options.items() for word in option]
    argv += [word for device in DEVICES for word in ("-device", device)]
    argv += ["-virtfs", f"{shared},mount_tag=debian,path={root}"]
    argv += ["-virtfs", f"{shared},mount_tag=machine,path=/"]
    argv += ["-serial", f"file:{initramfs.with_name('status')}"]
    modules = {"QEMU_MODULE_DIR": str(root / "usr/lib/x86_64-linux-gnu/qemu")}
    # Through a pipe, since QEMU would truncate a file that our output is going to.
    with subprocess.Popen(argv, env=modules, stdout=PIPE, stderr=STDOUT) as qemu:
        watchdog = threading.Timer(DEADLINE, qemu.kill)
        watchdog.start()
        restarted = False
        try:
            for line in qemu.stdout:
                restarted |= b"reboot: Restarting system" in line
                if b"has no peer" not in line:  # the cards are meant to have no network
                    print(line.decode(errors="replace").rstrip(), flush=True)
        finally:
            watchdog.cancel()
            qemu.kill()
    return restarted


def main(arguments: list[str]) -> int:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise LabError("the guest runs this machine's Python, so it needs Linux on x86-64")
    cache = Cache(default_root(), print)
    root = debian.guest_root(cache, index_modules)
    # Emulation makes imports slow, so pytest gets only the plugins that these tests use.
    command = [sys.executable, "-m", "pytest", "-v", "--color=no", f"--confcutdir={HERE}"]
    command += ["--disable-plugin-autoload", "-pasyncio", "-ptimeout", str(HERE), *arguments]
    with tempfile.TemporaryDirectory() as temporary:
        initramfs, status = Path(temporary, "initramfs"), Path(temporary, "status")
        make_initramfs(cache, root, command, initramfs)
        restarted = boot(root, initramfs)
        if not status.exists() or not status.read_text().strip():
            raise LabError(f"the guest crashed, or its tests took more than {DEADLINE}s")
        code, *rebooting = status.read_text().split()
        if rebooting and not restarted:
            raise LabError("a test asked for a reboot, but the guest's kernel did not restart")
        return int(code)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except LabError as error:
        sys.exit(f"error: {error}")
