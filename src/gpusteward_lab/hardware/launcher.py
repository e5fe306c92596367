"""The product's `Launcher`, implemented over a simulated machine in the same process."""

from collections.abc import Mapping

from gpusteward.host.base import HostError
from gpusteward.host.launch import Command
from gpusteward.host.tasks import Native, View
from gpusteward_lab.hardware.abi import mps, mps_control
from gpusteward_lab.hardware.host import SimulatedHost, run_process
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.process import Process


class SimulatedLauncher:
    """A `Launcher` for the one program that needs it: the MPS control daemon."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    async def serve(self, command: Command) -> None:
        await self._run(command, command.view, "")

    async def ask(self, command: Command, text: str) -> str:
        return await self._run(
            command, View(env=command.view.env, folders=command.view.folders), text
        )

    def provide(self, path: str, folders: Mapping[str, int]) -> None:
        for name in folders:  # The simulated /run has a folder only where it has a file.
            self._machine.put_file(f"{path}/{name}/.folder", b"")

    def discard(self, path: str) -> None:
        with self._machine.changing() as boot:
            for file in [name for name in boot.files if name.startswith(f"{path}/")]:
                del boot.files[file]

    async def _run(self, command: Command, view: View, text: str) -> str:
        name, *flags = command.argv
        source = command.programs.get(name, "")
        if name != mps.CONTROL or not SimulatedHost(self._machine).locate(source or "/absent"):
            raise HostError(f"cannot start {name}: No such file or directory")

        def main(native: Native) -> tuple[int, str]:
            assert isinstance(native, Process)
            return mps_control.run(self._machine, native.caller, flags, text)

        status, output = await run_process(self._machine, view, main, name=name)
        if status:
            raise HostError(f"{name} failed: {output.strip()}")
        return output.strip()
