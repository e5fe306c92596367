"""The programs modinfo, modprobe and rmmod."""

import re
from contextlib import suppress

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.files.modules import source_version, version_of
from gpusteward_lab.hardware.kernel import modules
from gpusteward_lab.hardware.kernel.module_table import MODULES
from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation
from gpusteward_lab.hardware.state import BootState


def modinfo(run: Invocation) -> list[str]:
    options, names = run.parse("", "-F|--field")
    if options.get("-F") not in ("version", "srcversion") or len(names) != 1:
        raise ExitError("modinfo: the lab simulates only one module's version or srcversion", 2)
    if not _installed(run, name := names[0].replace("-", "_")):
        raise ExitError(f"modinfo: ERROR: Module {names[0]} not found.")
    version = version_of(name, run.boot.library_version)
    if options["-F"] == "version":
        return [version] if version else []
    return [source_version(name, version)]


def modprobe(run: Invocation) -> list[str]:
    switches = "-r|--remove -a|--all -q|--quiet -D|--show-depends -b|--use-blacklist"
    options, names = run.parse(switches)
    if not names:
        raise ExitError("modprobe: ERROR: missing parameters. See -h.")
    for argument in names if options.keys() & {"-r", "-a"} else names[:1]:
        name = argument.replace("-", "_")
        folder = f"/lib/modules/{run.boot.spec.kernel}"
        if not _installed(run, name):
            raise ExitError(f"modprobe: FATAL: Module {argument} not found in directory {folder}")
        if "-b" in options and "-r" not in options and name in _blacklist(run):
            continue  # without a word, and with success
        if "-D" in options:
            return [
                f"insmod {folder}/kernel/{module}.ko" for module in (*MODULES[name].needs, name)
            ]
        if "-r" not in options:
            load(run, name)
        elif name in run.boot.modules:
            run.record()
            if modules.refcount(run.boot, name):
                raise ExitError(f"modprobe: FATAL: Module {name} is in use.")
            _unload_with_unused(run.boot, name)
    return []


def rmmod(run: Invocation) -> None:
    _, names = run.parse("")
    if not names:
        raise ExitError("rmmod: ERROR: missing module name.")
    run.record()
    errors = []
    for name in (argument.replace("-", "_") for argument in names):
        if name not in run.boot.modules:
            errors.append(f"rmmod: ERROR: Module {name} is not currently loaded")
        elif holders := " ".join(modules.holders(run.boot, name)):
            errors.append(f"rmmod: ERROR: Module {name} is in use by: {holders}")
        elif modules.refcount(run.boot, name):
            errors.append(f"rmmod: ERROR: Module {name} is in use")
        else:
            modules.unload(run.boot, name)
    if errors:
        raise ExitError("\n".join(errors))


def load(run: Invocation, name: str) -> None:
    """Load a module unless it is loaded, and fail as modprobe does."""
    if name not in run.boot.modules:
        run.record()
        try:
            modules.load(run.boot, name, run.root)
        except OSError as error:
            reason = f"could not insert '{name}': {error.strerror}"
            raise ExitError(f"modprobe: ERROR: {reason}") from None


def _installed(run: Invocation, name: str) -> bool:
    missing = name == "amdgpu" and run.machine.has(Fault.MODULE_MISSING)
    return name in modules.available(run.boot, run.root) and not missing


def _blacklist(run: Invocation) -> set[str]:
    tree, folder, names = run.machine.tree, f"{run.root}/etc/modprobe.d", []
    with suppress(OSError):
        for file in tree.names(folder):
            if file.endswith(".conf"):
                text = tree.read(f"{folder}/{file}").decode(errors="replace")
                names += re.findall(r"^\s*blacklist\s+(\S+)", text, re.M)
    return {name.replace("-", "_") for name in names}


def _unload_with_unused(boot: BootState, name: str) -> None:
    """Unload a module, and the modules that it needed if nothing else uses them."""
    with suppress(OSError):
        modules.unload(boot, name)
        for needed in MODULES[name].needs:
            _unload_with_unused(boot, needed)
