"""A node's operating system and kernel, spelt as in the tags of driver images. No I/O."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpusteward.controller.cache.nodes import OS_ID, OS_VERSION, NodeRecord

# The kubelet reports only PRETTY_NAME of os-release. The groups make up VERSION_ID.
_PRETTY_NAMES = {
    r"Ubuntu (\d+\.\d+)": "ubuntu",
    r"Debian GNU/Linux (\d+)": "debian",
    r"Red Hat Enterprise Linux CoreOS (4)(\d\d?)\.": "rhcos",
    r"Red Hat Enterprise Linux (?:Server |CoreOS )?(\d+)": "rhel",
    r"Rocky Linux (\d+)": "rocky",
    r"AlmaLinux (\d+)": "almalinux",
    r"Oracle Linux Server (\d+)": "ol",
    r"CentOS (?:Linux|Stream) (\d+)": "centos",
    r"Amazon Linux (\d+)": "amzn",
    r"SUSE Linux Enterprise Server (\d+(?:\.\d+)?)(?: SP(\d+))?": "sles",
    r"SUSE Linux Micro (\d+\.\d+)": "sl-micro",
}
_BY_MAJOR_VERSION = ("rhel", "rocky", "almalinux", "ol")
_SUFFIX = re.compile(rf"-({'|'.join(_PRETTY_NAMES.values())}|fedora|flatcar|azurelinux)[0-9.]*$")


class System(NamedTuple):
    """What a driver's image must match on a node."""

    os: str = ""  # such as ubuntu24.04; empty if it is not known
    kernel: str = ""

    @property
    def distribution(self) -> str:
        return self.os.rstrip("0123456789.")


def system_of(node: NodeRecord, remembered_os: str = "") -> System:
    """Return a node's system, from its status or else from Node Feature Discovery's labels.

    The status comes first, since those labels come and go, and lag behind an upgrade.
    """
    os = _from_pretty_name(node.os_image) or _from_labels(node.labels) or remembered_os
    return System(os, re.sub(r"[^A-Za-z0-9_.-]", "_", node.kernel).strip("_.-"))


def parse_system(os: str, kernel: str) -> System:
    """Read a Node's osImage, or os-release's ID and VERSION_ID as in rhel9.4."""
    short = re.fullmatch(r"([a-z]+(?:-[a-z]+)*)[ -]?(\d+(?:\.\d+)*)", os.lower())
    labels = {OS_ID: short[1], OS_VERSION: short[2]} if short else {}
    return system_of(NodeRecord("", os_image=os, kernel=kernel, labels=labels))


def has_os_suffix(tag: str) -> bool:
    return _SUFFIX.search(tag) is not None


def _from_pretty_name(pretty_name: str) -> str:
    for pattern, distribution in _PRETTY_NAMES.items():
        if match := re.match(pattern, pretty_name):
            return distribution + ".".join(filter(None, match.groups()))
    return ""


def _from_labels(labels: Mapping[str, str]) -> str:
    distribution, version = labels.get(OS_ID), labels.get(OS_VERSION)
    if not (distribution and version):
        return ""
    return distribution + (version.split(".")[0] if distribution in _BY_MAJOR_VERSION else version)
