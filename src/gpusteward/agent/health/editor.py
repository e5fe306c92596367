"""The book as it is being written: each change to a case makes its news."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpusteward.agent.devices.replicas import device_holders
from gpusteward.agent.health import events
from gpusteward.agent.health.overrides import case_key
from gpusteward.agent.health.state import GpuRemediation, RemediationState
from gpusteward.agent.model import Gpu
from gpusteward.api.health import EventReason

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, book: RemediationState, node: str) -> None:
        self.node = node
        self.book = book
        self.pods: Mapping[str, str] = {}  # by the id that each holds
        self.tally: Counter[tuple[str, str]] = Counter()  # of attempts, by address and remedy

    def follow(self, cards: Sequence[Gpu], pods: Mapping[str, str]) -> None:
        """Of a GPU that has left, only a quarantine is kept: it may be put back.

        None counts as gone while a GPU has yet to tell its UUID, as before its driver has started.
        """
        self.pods, old = pods, self.book.cases
        is_unsure = any(not (card.gpu.uuid or card.gpu.function.virtual) for card in cards)
        kept = {
            key: case
            for key, case in old.items()
            if case.quarantine or (is_unsure and not _is_address(key))
        }
        for card in cards:  # its UUID may have become known, or have replaced a partition's
            keys = [key for key in (card.former_uuid, case_key(card), card.address) if key in old]
            kept = {key: case for key, case in kept.items() if key not in keys}
            if own := [old[key] for key in keys if key]:
                kept[case_key(card)] = max(own, key=lambda case: bool(case.quarantine))
        if cards:
            self.book = replace(self.book, cases=kept)

    def case(self, card: Gpu) -> GpuRemediation:
        return self.book.cases.get(case_key(card), GpuRemediation())

    def set(self, card: Gpu, case: GpuRemediation) -> None:
        for reason, text in events.about(self.case(card), case):
            self.tell(card, reason, text)
        for remedy, count in (Counter(case.attempts) - Counter(self.case(card).attempts)).items():
            self.tally[card.address, remedy] += count
        self._store(card, case)

    def forgive(self, card: Gpu, why: str) -> None:
        self.tell(card, "GPUReleased", why)
        errands = {key: each for key, each in self.book.errands.items() if key != card.address}
        self.book = replace(self.book, errands=errands)
        self._store(card, GpuRemediation())

    def reboot_failed(self, cards: Sequence[Gpu], error: str) -> None:
        self.book = replace(self.book, reboot_asked_at=None)
        for card in cards:
            if "Reboot" in (case := self.case(card)).attempts:
                self.set(card, replace(case, error=error))
            elif card.address in self.book.errands:
                self.tell(card, "GPURepairFailed", f"still needs a reboot: {error}")

    def tell(self, card: Gpu, reason: EventReason, text: str) -> None:
        pods = sorted({pod for each in device_holders(card, self.pods).values() for pod in each})
        message = f"{card.title} {text}" + (f" (held by {', '.join(pods)})" if pods else "")
        told = events.added(self.book.news, reason, message, pods, time.time())
        if told is not self.book.news:
            log.info("%s", message, extra={**card.log_fields, "reason": reason, "pods": pods})
        self.book = replace(self.book, news=told)

    def _store(self, card: Gpu, case: GpuRemediation) -> None:
        cases = self.book.cases | {case_key(card): case}
        self.book = replace(
            self.book, cases={k: v for k, v in cases.items() if v != GpuRemediation()}
        )


def _is_address(key: str) -> bool:
    return ":" in key
