"""The type of a program in a light node's container, and the two trivial programs."""

import asyncio
from collections.abc import Awaitable, Callable

Exit = tuple[int, str]  # the code and the termination message
SetReady = Callable[[bool], Awaitable[None]]
Program = Callable[[SetReady], Awaitable[Exit]]  # Cancelling it is the container's SIGTERM.


async def idle(set_ready: SetReady) -> Exit:
    """Become ready, and run until stopped."""
    await set_ready(True)
    return await asyncio.Future[Exit]()


async def succeed(set_ready: SetReady) -> Exit:
    """End at once, with success."""
    return 0, ""
