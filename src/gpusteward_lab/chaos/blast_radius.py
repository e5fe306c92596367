"""What one mistake has cost the fleet, by the audit log, the kubelets and the simulator. No I/O."""

from collections.abc import Mapping

from gpusteward_lab.chaos.sample import Sample


class BlastRadius:
    def __init__(self, before: Mapping[str, Sample], limit: int, *, false_alarm: bool) -> None:
        self.limit = limit  # how many nodes it may cost
        self.evicted: set[str] = set()  # the nodes that have lost a running pod
        self._before = dict(before)
        self._false_alarm = false_alarm
        self._shrunk: set[str] = set()
        self._reset: set[str] = set()

    def note(self, node: str, sample: Sample) -> None:
        before = self._before[node]
        if sample.capacity < before.capacity:
            self._shrunk.add(node)
        if sample.setups != before.setups:
            self._reset.add(node)

    @property
    def nodes(self) -> set[str]:
        """Return the nodes that it has cost. A false alarm rightly withdraws devices everywhere."""
        return self.evicted & self._reset if self._false_alarm else self.evicted | self._shrunk

    @property
    def evicted_without_remedy(self) -> set[str]:
        """Return the nodes that have lost a pod to a false alarm, with no remedy tried there."""
        return self.evicted - self._reset if self._false_alarm else set()

    def not_restored(self, samples: Mapping[str, Sample]) -> list[str]:
        return [
            node
            for node, before in self._before.items()
            if node not in samples or samples[node].capacity < before.capacity
        ]
