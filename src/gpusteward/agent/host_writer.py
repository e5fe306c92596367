"""Writes the host's files that a Decision needs before its devices are advertised."""

from gpusteward.agent.devices import dev_char, files, isolation, ready_files
from gpusteward.agent.devices.files import RegularFile, Symlink
from gpusteward.agent.dra.metadata import MetadataFiles
from gpusteward.agent.observed import WriteErrors
from gpusteward.agent.reconcile import Decision
from gpusteward.host.base import Host


class HostWriter:
    """Keeps the CDI specs, links and ready files, and the drivers' isolation of tenants."""

    def __init__(self, host: Host, metadata: MetadataFiles) -> None:
        self.errors = WriteErrors()  # of the last call
        self._host = host
        self._metadata = metadata
        self._has_ready_files = False

    def write(self, decision: Decision) -> WriteErrors:
        """Write as much as possible, and return what went wrong. It blocks."""
        self.errors = WriteErrors() if decision.spec.observe_only else self._write(decision)
        return self.errors

    def _write(self, decision: Decision) -> WriteErrors:
        host, spec, node, dra = self._host, decision.spec, decision.health.node, decision.dra
        failures = files.write(decision.files)
        managed = node.without_vendors(decision.vendor_dra)
        setup_errors = (
            dev_char.make_links(host, managed, spec),
            isolation.apply(host, managed, spec),
        )
        ready_error = self.errors.ready_files
        if spec.operands or self._has_ready_files:  # or the files may be another operator's
            self._has_ready_files = bool(spec.operands)
            ready_error = ready_files.write(host, node, wanted=self._has_ready_files)
        return WriteErrors(
            cdi_specs=failures.get(RegularFile, ""),
            links=failures.get(Symlink, ""),
            claim_metadata=self._metadata.sync(dra.prepared, dra.devices)
            if dra.serves_claims
            else "",
            ready_files=ready_error,
            host_setup="; ".join(filter(None, setup_errors)),
        )
