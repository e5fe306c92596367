"""Renew `pins.json`: python -m gpusteward_lab.tools.lock [CONDA_SUBDIR]... [--only NAME]...

Solves `pins.environments` for the given conda subdirs (default: this machine's) and keeps the
pins of the others. The Debian pins of every architecture are read from this machine's mirror.
With --only, just the named environments are renewed.
"""

import argparse
import asyncio
import functools
import lzma
import re
import sys
import tempfile
import urllib.request
from collections.abc import Collection
from pathlib import Path

import msgspec

from gpusteward_lab.tools import conda_install, debian, pins


@functools.cache
def _index(mirror: str, suite: str, architecture: str) -> dict[str, pins.DebianPackage]:
    """Return every package of a suite, by name."""
    stanzas = []
    for component in pins.DEBIAN_COMPONENTS:
        index = f"{mirror}/dists/{suite}/{component}/binary-{architecture}/Packages.xz"
        with urllib.request.urlopen(index, timeout=60) as response:
            stanzas += lzma.decompress(response.read()).decode().split("\n\n")
    packages = (dict(re.findall(r"(?m)^(\w+): (.*)$", stanza)) for stanza in stanzas)
    return {
        fields["Package"]: pins.DebianPackage(
            fields["Version"], fields["Filename"], int(fields["Size"]), fields["SHA256"]
        )
        for fields in packages
        if fields
    }


def debian_pins(
    mirror: str, architecture: str, names: Collection[str]
) -> dict[str, pins.DebianPackage]:
    """Return the current pins of these packages in the pinned suite."""
    index = _index(mirror, pins.DEBIAN_SUITE, architecture)
    return {name: pin for name, pin in index.items() if name in names}


def _renew_debian(renewed: pins.Pins) -> None:
    mirror = debian.mirror()
    if not mirror:
        sys.exit(f"This machine uses no Debian mirror: set {debian.MIRROR_VARIABLE}.")
    for architecture in pins.ARCHITECTURES.values():
        renewed.debian[architecture.debian] = {
            name: _index(mirror, suite, architecture.debian)[package]
            for name, (suite, package) in pins.DEBIAN_PACKAGES.items()
        }
        renewed.nvidia[architecture.debian] = debian_pins(
            mirror, architecture.debian, pins.NVIDIA_PACKAGES
        )
    with debian.private_apt(mirror, Path(tempfile.gettempdir())) as (apt, _):
        renewed.guest = debian_pins(mirror, "amd64", debian.guest_closure(apt))


def main() -> None:
    this_subdir = pins.architecture().conda
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subdirs", nargs="*", default=[this_subdir])
    parser.add_argument("--only", action="append", choices=list(pins.environments(this_subdir)))
    options, renewed = parser.parse_args(), pins.load()
    if not options.only:
        _renew_debian(renewed)
    for subdir in options.subdirs:
        kept = renewed.conda.get(subdir, {}) if options.only else {}
        renewed.conda[subdir] = kept | {
            name: asyncio.run(conda_install.solve(subdir, name))
            for name in options.only or pins.environments(subdir)
        }
    text = msgspec.json.format(msgspec.json.encode(renewed), indent=1).decode()
    one_package_a_line = re.sub(r"\{[^{}]*\}", lambda match: " ".join(match[0].split()), text)
    pins.FILE.write_text(one_package_a_line + "\n")


if __name__ == "__main__":
    main()
