"""Solves and installs conda environments with py-rattler. As a program: install NAME in PREFIX.

It gets a process of its own because its threads outlive a Ctrl-C, and because its callers may
already be inside an event loop.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

import rattler

from gpusteward_lab import linux
from gpusteward_lab.tools import pins
from gpusteward_lab.tools.pins import CondaPackage

CHANNEL = "conda-forge"


async def solve(subdir: str, environment: str) -> list[CondaPackage]:
    """Return the packages of an environment, for the oldest machine that the lab supports."""
    oldest_machine = {"__glibc": pins.GLIBC, "__linux": "4.18", "__unix": "0"}
    records = await rattler.solve(
        [CHANNEL],
        pins.environments(subdir)[environment],
        platforms=[rattler.Subdir(subdir), rattler.Subdir("noarch")],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in oldest_machine.items()
        ],
    )
    packages = [
        CondaPackage(
            name=record.name.normalized,
            version=str(record.version),
            build=str(record.build),
            subdir=record.subdir,
            extension="conda" if record.file_name.endswith(".conda") else "tar.bz2",
            size=record.size or 0,
            sha256=(record.sha256 or b"").hex(),
        )
        for record in records
    ]
    return sorted(packages, key=lambda package: package.name)


def _record(package: CondaPackage) -> rattler.RepoDataRecord:
    channel = rattler.Channel(CHANNEL).base_url
    file = f"{package.name}-{package.version}-{package.build}.{package.extension}"
    described = rattler.PackageRecord(
        name=package.name,
        version=package.version,
        build=rattler.BuildString(package.build),
        build_number=0,
        subdir=package.subdir,
        sha256=bytes.fromhex(package.sha256),
        size=package.size,
    )
    return rattler.RepoDataRecord(described, file, f"{channel}{package.subdir}/{file}", channel)


async def install(environment: str, prefix: Path) -> None:
    """Install an environment's pinned packages, or the newest if none are pinned."""
    subdir = pins.architecture().conda
    pinned = pins.load().conda.get(subdir, {}).get(environment)
    await rattler.install(
        [_record(package) for package in pinned or await solve(subdir, environment)],
        prefix,
        cache_dir=prefix.parent / "conda-packages",
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
    )


def main(environment: str, prefix: str) -> int:
    linux.signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        asyncio.run(install(environment, Path(prefix)))
    except Exception as error:  # rattler's errors share no narrower base
        print(error, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # without waiting for rattler's threads
