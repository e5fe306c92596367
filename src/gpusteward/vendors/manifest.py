"""What shared code knows about a vendor: data that is light enough for every process to import."""

from dataclasses import dataclass, field

from gpusteward.vendors.snapshot_rules import SnapshotRules


@dataclass(frozen=True, kw_only=True)
class VendorManifest:
    name: str
    # Its hardware code, as module:class. Only the agent and the commands for a host import it.
    driver: str
    snapshot: SnapshotRules = field(default_factory=SnapshotRules)
