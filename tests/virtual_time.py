"""An event loop on which time is virtual, so that a scenario of an hour takes a moment.

The loop does one thing at a time. It lets each thread that a test starts run until the thread ends
or blocks, and when nothing at all can run, it jumps its clock to the next timer. Sockets within the
process work as usual.
"""

import asyncio
import contextlib
import queue
import selectors
import threading
import time

from gpusteward.clock import Clock

_START = 100_000.0  # simulated processes that began at 0 began long ago
_TICK = 1e-6  # no two readings of the clock are equal
_ITERATION = 2e-4  # so that time passes beside a task that never waits


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """While it exists, a thread's clock, its sleeps and its waits for a condition are virtual."""

    def __init__(self):
        self._now = _START
        self._threads = set()  # those that were started while the loop exists
        self._working = set()  # those of them that are neither blocked nor done
        self._blocked = set()
        self._changes = queue.SimpleQueue()
        self._real = threading.Thread.start, threading.Condition.wait, time.sleep, time.monotonic
        super().__init__(_Selector(self))
        threading.Thread.start = lambda thread: self._start(thread)
        threading.Condition.wait = lambda condition, timeout=None: self._wait(condition, timeout)
        time.sleep, time.monotonic = self._sleep, self._monotonic

    def time(self):
        self._now += _TICK
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        """Give each call a thread of its own, since an idle pool's threads would seem to work."""
        future = self.create_future()

        def finish(set_outcome, outcome):
            if not future.done():
                set_outcome(outcome)

        def run():
            try:
                outcome = future.set_result, function(*arguments)
            except Exception as error:
                outcome = future.set_exception, error
            with contextlib.suppress(RuntimeError):  # the test is over
                self.call_soon_threadsafe(finish, *outcome)

        threading.Thread(target=run, daemon=True).start()
        return future

    def close(self):
        threading.Thread.start, threading.Condition.wait, time.sleep, time.monotonic = self._real
        super().close()
        for waiter in list(self._blocked):
            waiter.release()

    def wait_for_threads(self):
        while self._working:
            self._changes.get()

    def advance(self, seconds):
        self._now += seconds

    def _start(self, thread):
        run = thread.run

        def tracked():
            try:
                run()
            finally:
                self._threads.discard(thread)
                self._stops_working(thread)

        thread.run = tracked
        self._threads.add(thread)
        self._working.add(thread)
        self._real[0](thread)

    def _stops_working(self, thread):
        self._working.discard(thread)
        self._changes.put(None)

    def _wait(self, condition, timeout):
        thread = threading.current_thread()
        if thread not in self._threads:
            return self._real[1](condition, timeout)
        waiter = _Waiter(self, thread)
        condition._waiters.append(waiter)  # `notify` calls its `release`
        if timeout is not None:
            self.call_soon_threadsafe(self.call_later, timeout, waiter.release)
        self._blocked.add(waiter)
        self._stops_working(thread)
        state = condition._release_save()
        waiter.gate.acquire()
        condition._acquire_restore(state)
        timed_out = waiter in condition._waiters
        if timed_out:
            condition._waiters.remove(waiter)
        return not timed_out

    def _monotonic(self):
        return self._now if threading.current_thread() in self._threads else self._real[3]()

    def _sleep(self, seconds):
        if threading.current_thread() in self._threads:
            threading.Event().wait(seconds)
        else:
            self._real[2](seconds)


class _Waiter:
    """A blocked thread. It counts as working from the moment that it is notified."""

    def __init__(self, loop, thread):
        self.gate = threading.Lock()
        self.gate.acquire()
        self._loop, self._thread = loop, thread

    def release(self):
        with contextlib.suppress(KeyError):  # it was notified before its time was up
            self._loop._blocked.remove(self)
            self._loop._working.add(self._thread)
            self.gate.release()


class _Selector(selectors.DefaultSelector):
    """Where the loop would sleep, it moves the clock on."""

    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        self._loop.wait_for_threads()
        events = super().select(0)
        if not events and timeout is None:
            raise RuntimeError("every task and thread is blocked, and no timer is set")
        self._loop.advance(_ITERATION if events else max(timeout, _ITERATION))
        return events


class LoopClock(Clock):
    """The running loop's time, virtual or real. A test can also put it forward."""

    def __init__(self):
        self.ahead = 0.0
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - self._loop.time()

    def monotonic(self):
        return self._loop.time() + self.ahead

    def wall(self):
        return self._epoch + self.monotonic()


def monotonic_clock():
    """Return the running loop's clock, virtual or real. In a test with no loop, the real one."""
    try:
        return asyncio.get_running_loop().time
    except RuntimeError:
        return time.monotonic
