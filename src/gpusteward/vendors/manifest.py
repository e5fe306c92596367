"""What shared code knows about a vendor: data that is light enough for every process to import."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpusteward.vendors.snapshot_rules import SnapshotRules


@dataclass(frozen=True, kw_only=True)
class VendorManifest:
    name: str
    title: str = ""  # how messages spell the vendor, if not as `name`
    # Its hardware code, as module:class. Only the agent and the commands for a host import it.
    driver: str
    # Its `Converter`, as module:class, if it has one. Only `gpusteward convert` imports it.
    converter: str = ""
    # What a VM gets under each resource name of its KubeVirt plugin, by a regular expression.
    vm_resources: Mapping[str, str] = field(default_factory=dict)
    snapshot: SnapshotRules = field(default_factory=SnapshotRules)
