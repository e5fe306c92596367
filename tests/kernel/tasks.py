"""Tasks for the child process to import."""

from gpusteward.host import vfio
from gpusteward.host.tasks import Native


def probe_while_open(native: Native, request: str) -> vfio.GroupProbeResult:
    with native.open(request):
        return vfio.probe(native, request)


def eat_memory(native: Native, request: str) -> str:
    eaten = []
    while True:
        eaten.append(b"x" * (8 << 20))
