"""Runs system calls that may never return, in threads that do not delay the process's exit."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_under_way: dict[Hashable, Future[Any]] = {}


def detached(call: Callable[..., T], *arguments: Hashable) -> Future[T]:
    """Make a call in a thread that nothing joins. It cannot be cancelled, only left.

    If the same call is still under way, share its outcome: retries must not pile up threads.
    """
    key = (call, arguments)
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    if (earlier := _under_way.setdefault(key, outcome)) is not outcome:
        return earlier

    def work() -> None:
        try:
            try:
                result = call(*arguments)
            finally:
                del _under_way[key]
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    threading.Thread(target=work, daemon=True).start()
    return outcome
