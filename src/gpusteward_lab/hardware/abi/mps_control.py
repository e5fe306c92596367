"""The program nvidia-cuda-mps-control. On a full node, its shim in shims/ calls this module."""

from collections.abc import Sequence

from gpusteward_lab.hardware.abi import mps
from gpusteward_lab.hardware.abi.caller import Caller
from gpusteward_lab.hardware.abi.cuda import Cuda, visible_gpus
from gpusteward_lab.hardware.abi.library import Library, Word, export
from gpusteward_lab.hardware.machine import Machine


def run(machine: Machine, caller: Caller, flags: Sequence[str], text: str) -> tuple[int, str]:
    """Run the program, and return its exit status and output. The daemon blocks until it ends."""
    try:
        if not flags:
            answers = [mps.command(machine, caller, line) for line in text.splitlines()]
            return 0, "".join(f"{answer}\n" for answer in answers if answer)
        if "-f" not in flags or not set(flags) <= {"-f", "-M"}:
            return 2, "the lab simulates only the daemon in the foreground: -f, and -M\n"
        # The server, which needs the library and the nodes, would have this process's view.
        gpus = visible_gpus(machine, caller) if caller.can_load(Cuda.soname) else []
        mps.serve(machine, caller, gpus, multi_user="-M" in flags)
    except OSError as error:
        return 1, f"{error.strerror or error}\n"
    return 0, ""


class MpsControl(Library):
    """The program as a library with one function, which is how its shim reaches it."""

    soname = mps.CONTROL
    null_argument = no_driver = 1

    @export("main")
    def main(self, flags: Word, text: Word, output: Word, size: int) -> int:
        arguments = self.caller.read_text(flags).split(), self.caller.read_text(text)
        status, printed = run(self.machine, self.caller, *arguments)
        self.caller.write(output, printed.encode()[: size - 1] + b"\0")
        return status
