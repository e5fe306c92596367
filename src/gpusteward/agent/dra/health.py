"""The health of claimed devices, as their pods' status is to show it. No I/O."""

from collections.abc import Iterable

from gpusteward.agent.checkpoint import Claim
from gpusteward.agent.dra.claims import Shop
from gpusteward.agent.dra.devices import prefix
from gpusteward.agent.health.probes import proof_of
from gpusteward.kubelet.health import DeviceHealth
from gpusteward.vendors.check_result import CheckResult


def claimed_health(claims: Iterable[Claim], shop: Shop) -> list[DeviceHealth]:
    devices = {(pick.pool, pick.name) for claim in claims for pick in claim.picks}
    return [_health(pool, name, shop) for pool, name in sorted(devices)]


def _health(pool: str, name: str, shop: Shop) -> DeviceHealth:
    """Only a fault makes a device unhealthy. One that is being emptied for a change still works."""
    failures = [verdict for verdict in _findings(name, shop) if verdict and not verdict.passed]
    if fault := next((verdict for verdict in failures if verdict.result == "Fault"), None):
        return DeviceHealth(pool, name, False, fault.message)
    if failures:
        return DeviceHealth(pool, name, None, failures[0].message)
    if name in shop.wares and shop.wares[name].usable:
        return DeviceHealth(pool, name, True)
    return DeviceHealth(pool, name, None, "it is not proven yet")


def _findings(name: str, shop: Shop) -> list[CheckResult | None]:
    """A device that has gone, as when its GPU fell off the bus, has the verdicts of that GPU."""
    if ware := shop.wares.get(name):
        return [ware.verdict, ware.gpu_finding]
    cards = (card for card in shop.picture.cards if name.startswith(prefix(card)))
    proofs = (proof_of(subject, shop.proofs) for card in cards for subject in card.subjects)
    return [proof.verdict for proof in proofs if proof]
