"""The one budget: which nodes may be disrupted now, and who is next. No I/O."""

from collections.abc import Callable, Collection
from itertools import islice


def slot_count(max_unavailable: int | str, nodes: int) -> int:
    if isinstance(max_unavailable, int):
        return max_unavailable
    return max(1, nodes * int(max_unavailable.removesuffix("%")) // 100)


class Budget:
    """Repairs first, and otherwise first come, first served.

    A node that only waits with its place lends it to a repair, so at most twice as many nodes
    have one. `wake` is called with each node whose turn may have come.
    """

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._size = 1
        self._placed: set[str] = set()
        self._lent: set[str] = set()
        self._queue: dict[str, None] = {}
        self._repairs: dict[str, None] = {}  # those of the queue that go first

    @property
    def size(self) -> int:
        return self._size

    @property
    def placed(self) -> Collection[str]:
        return self._placed

    @property
    def queued(self) -> Collection[str]:
        return self._queue.keys()

    def resize(self, size: int) -> None:
        if size != self._size:
            self._size = size
            self._call_next()

    def seat(self, node: str) -> None:
        """Record a place that has been given already, even if there are too many."""
        self._dequeue(node)
        self._placed.add(node)

    def lend(self, node: str, *, waiting: bool) -> None:
        """Note whether a node that has a place is only waiting, so that no repair waits for it."""
        if not (waiting and node in self._placed):
            self._lent.discard(node)
        elif node not in self._lent:
            self._lent.add(node)
            self._call_next()

    def enqueue(self, node: str, *, repair: bool = False) -> None:
        if node in self._placed:
            return
        self._queue.setdefault(node)
        if repair:
            self._repairs.setdefault(node)
        elif node in self._repairs:
            del self._repairs[node]
            self._call_next()

    def admit(self, node: str, *, repair: bool = False) -> bool:
        """Give the node a place if it is its turn, and otherwise keep it in the queue."""
        self.enqueue(node, repair=repair)
        if node in self._next():
            self.seat(node)
        return node in self._placed

    def release(self, node: str) -> None:
        if node in self._placed or node in self._queue:
            self._placed.discard(node)
            self._lent.discard(node)
            self._dequeue(node)
            self._call_next()

    def _dequeue(self, node: str) -> None:
        self._queue.pop(node, None)
        self._repairs.pop(node, None)

    def _next(self) -> list[str]:
        free = self._size - len(self._placed)
        changes = (node for node in self._queue if node not in self._repairs)
        return [
            *islice(self._repairs, max(0, free + min(len(self._lent), self._size))),
            *islice(changes, max(0, free - len(self._repairs))),
        ]

    def _call_next(self) -> None:
        for node in self._next():
            self._wake(node)
