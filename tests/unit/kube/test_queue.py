"""The work queue runs each key one at a time, and retries with back-off."""

import asyncio
import itertools

import pytest

from gpusteward.kube.api import ApiError
from gpusteward.kube.queue import KeyedQueue
from gpusteward.retry import RetryPolicy
from tests.support import until


@pytest.fixture
async def running():
    tasks = []
    yield lambda queue: tasks.append(asyncio.create_task(queue.run(workers=4)))
    for task in tasks:
        task.cancel()


async def test_keys_run_together_but_a_repeated_key_waits_and_runs_once_more(running):
    started, gate = [], asyncio.Event()

    async def reconcile(key):
        started.append(key)
        await gate.wait()

    running(queue := KeyedQueue(reconcile))
    queue.add("a")
    await until(lambda: started)
    for key in "aaab":
        queue.add(key)
    await until(lambda: "b" in started)
    assert started == ["a", "b"]
    gate.set()
    await until(lambda: started.count("a") == 2)
    queue.add("last")
    await until(lambda: "last" in started)
    assert started == ["a", "b", "a", "last"]


async def test_failures_back_off_and_success_starts_over(running, monkeypatch):
    outcomes = iter(
        [ApiError(409, "raced"), ValueError("bug"), ApiError(0, "away"), None, OSError()]
    )
    runs, delays = itertools.count(1), []

    async def reconcile(key):
        if next(runs) == 4:
            queue.add(key)
        if error := next(outcomes, None):
            raise error

    queue = KeyedQueue(reconcile, first_retry=1, longest_retry=3)
    monkeypatch.setattr(
        queue, "add_after", lambda key, delay: (delays.append(delay), queue.add(key))
    )
    running(queue)
    queue.add("a")
    await until(lambda: len(delays) == 4)
    assert delays == [1, 2, 3, 1]


def test_back_off_survives_any_number_of_failures():
    assert RetryPolicy(0.1, 30).delay(10**6) == 30
