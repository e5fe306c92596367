"""A work queue of keys. Different keys run together; the same key never does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Histogram

from gpusteward import logs
from gpusteward.kube.api import ApiError
from gpusteward.retry import RetryPolicy

log = logging.getLogger(__name__)

RECONCILES = Counter(
    "gpusteward_reconciles",
    "Runs of a queue's keys. One that has raced met a newer object, which is normal.",
    ("queue", "result"),
    registry=None,
)
DURATIONS = Histogram(
    "gpusteward_reconcile_duration_seconds",
    "How long a run takes.",
    ("queue",),
    buckets=(0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
    registry=None,
)

_RESULTS = ("success", "raced", "error")
_FAILING_THRESHOLD = 5  # failures in a row


class KeyedQueue:
    """Calls `reconcile(key)` for each key that is added, and again with back-off if it fails."""

    def __init__(
        self,
        reconcile: Callable[[str], Awaitable[None]],
        name: str = "default",
        *,
        first_retry: float = 0.05,
        longest_retry: float = 30,
    ) -> None:
        self.name = name
        self._reconcile = reconcile
        self._retry_policy = RetryPolicy(first_retry, longest_retry)
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._dirty: set[str] = set()  # due to run; in `_ready` too, unless running
        self._running: set[str] = set()
        self._failures: dict[str, int] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._runs = {result: RECONCILES.labels(name, result) for result in _RESULTS}
        self._durations = DURATIONS.labels(name)

    @property
    def depth(self) -> int:
        """Count the keys that are due to run."""
        return len(self._dirty)

    @property
    def failing(self) -> int:
        """Count the keys that keep failing."""
        return sum(count >= _FAILING_THRESHOLD for count in self._failures.values())

    def add(self, key: str) -> None:
        """Ask for one more run of `key`, however often this is called before it starts."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._running:
                self._ready.put_nowait(key)

    def add_after(self, key: str, delay: float) -> None:
        """Like `add` after `delay`, unless the key is already due to run."""
        if key not in self._timers and key not in self._dirty:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def run(self, workers: int = 1) -> None:
        """Work on up to `workers` keys at a time, until cancelled."""
        async with asyncio.TaskGroup() as group:
            for _ in range(workers):
                group.create_task(self._work())

    async def _work(self) -> None:
        while True:
            key = await self._ready.get()
            self._dirty.remove(key)
            self._running.add(key)
            # So a line from the queue named "node" has the field `node`.
            with logs.with_fields(queue=self.name, **{self.name: key}), self._durations.time():
                result = await self._run_once(key)
            self._runs[result].inc()
            if result == "success":
                self._failures.pop(key, None)
            else:
                self._retry(key)
            self._running.remove(key)
            if key in self._dirty:
                self._ready.put_nowait(key)

    async def _run_once(self, key: str) -> str:
        """Reconcile a key, and return the result as the metric labels it."""
        try:
            await self._reconcile(key)
        except ApiError as error:
            level = logging.DEBUG if error.raced else logging.WARNING
            log.log(level, "%s: %s", key, error, extra={"code": error.code})
            return "raced" if error.raced else "error"
        except Exception:
            log.exception("%s could not be reconciled", key)
            return "error"
        return "success"

    def _retry(self, key: str) -> None:
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        self.add_after(key, self._retry_policy.delay(failures))
