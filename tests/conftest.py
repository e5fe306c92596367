import asyncio
import contextlib
import os

import pytest

from gpusteward_lab.lab import why_not_full
from tests import nvidia_packages
from tests.bench import running_bench
from tests.virtual_time import VirtualTimeLoop


def pytest_asyncio_loop_factories(item):
    """Run the tests of simulated machines on virtual time, but for those marked `real_time`."""
    has_vendor_rig = item.path.parent.match("unit/vendors") and "rig" in item.fixturenames
    if ("bench" in item.fixturenames or has_vendor_rig) and not item.get_closest_marker(
        "real_time"
    ):
        return {"virtual": VirtualTimeLoop}
    return {"real": asyncio.new_event_loop}


@pytest.fixture
async def bench():
    """Return a function that starts a Bench for some hardware."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *args, **options: stack.enter_async_context(running_bench(*args, **options))


@pytest.fixture(scope="session")
def full_nodes():
    """Skip where full nodes cannot run. CI exists to run them, so there it is a failure."""
    if reason := why_not_full():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"full nodes cannot run, because {reason}")


@pytest.fixture(scope="session")
def real_nvidia():
    """NVIDIA's real libraries and programs, as Debian installs them. Fetched once, then cached."""
    return nvidia_packages.install()
