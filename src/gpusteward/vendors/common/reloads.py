"""Decides whether a kernel driver may be reloaded, given the GPUs that this stops. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import Rule
from gpusteward.api.selectors import names_specific_gpus


class Obstacle(NamedTuple):
    """Why a request that needs a reload is refused."""

    reason: str
    cause: str
    hint: str


def reload_obstacles(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], cannot_reload: str
) -> Iterator[Obstacle]:
    """Yield each reason to refuse a reload.

    `gpus` are the GPUs that the reload stops. `rules` has each GPU that is to serve containers.
    """
    if cannot_reload:
        yield Obstacle("CannotReload", cannot_reload, "install the driver on the host")
    for gpu in gpus:
        if (rule := rules.get(gpu.address)) is None:
            cause = f"that would stop {gpu.title}, which is not for pods"
            yield Obstacle("ReloadTooWide", cause, "put it in mode container")
        elif gpu.pci.console and not names_specific_gpus(rule.select):
            cause = f"that would unbind {gpu.title}, which has the console"
            yield Obstacle("ReloadTooWide", cause, "select it by address in a GPUProfile rule")
