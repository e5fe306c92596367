import os

import pytest

from gpusteward_lab.lab import why_not_full
from tests import nvidia_packages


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
