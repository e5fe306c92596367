"""Completes /dev with udev's links, the kernel's log, and what programs have changed."""

from gpusteward_lab.hardware import kmsg
from gpusteward_lab.hardware.file_tree import CharDevice, File, FileTree, Folder
from gpusteward_lab.hardware.state import BootState


def add(tree: FileTree, boot: BootState) -> None:
    # udev hears only of the kernel's nodes, and NVIDIA's are not among them.
    for path, node in list(tree.walk("/dev")):
        if isinstance(node, CharDevice):
            tree.add_link(f"/dev/char/{node.major}:{node.minor}", path)
    # As a device node, it would lead a full node to the log of the machine that runs the lab.
    tree.add(kmsg.PATH, File(permissions=0o644, store=boot.log.write))
    for path, (changed, serial) in boot.dev.items():
        try:
            existing = tree.lookup(path, follow=False)[1]
        except OSError:
            existing = None
        if isinstance(changed, Folder):
            if not isinstance(existing, Folder):  # or it would hide the kernel's nodes in it
                tree.add(path, Folder())
        elif changed:
            tree.add(path, changed)
        elif existing:
            tree.remove(path)
        tree.serials[path] = serial
