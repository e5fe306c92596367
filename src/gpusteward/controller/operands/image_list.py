"""Lists every image that a policy makes nodes pull, from the pods that it renders to. No I/O."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpusteward.api.meta import Model
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import images, render
from gpusteward.controller.operands.agent import AGENT, AgentSettings, Gate
from gpusteward.controller.operands.driver_spec import build_for, driver_spec_of
from gpusteward.controller.operands.operating_systems import System
from gpusteward.vendors.common.pod_templates import Object, OperandError

_PLACEHOLDER = "unknown.invalid/unknown-image"  # stands in for the chart's image, and is left out


class SystemNeededError(OperandError):
    """A driver's image depends on the nodes' OS or kernel, which was not given."""

    def __init__(self, part: str) -> None:
        super().__init__(f"its image depends on the nodes' {part}")
        self.part = part


class Image(Model, frozen=True):
    """One image to mirror."""

    source: str  # where it is without operandDefaults.registry
    pulled_as: str
    used_by: tuple[str, ...]


def list_images(
    policy: PolicySpec, chart_image: str, environ: Mapping[str, str], systems: Sequence[System]
) -> list[Image]:
    """Return the images for nodes of these systems. Raises OperandError.

    `chart_image` is gpusteward's own image, or empty if that is not known.
    """
    registry = policy.operand_defaults.registry
    agent_image = chart_image or f"{_PLACEHOLDER}/gpusteward:0"
    unmirrored = replace(policy, operand_defaults=replace(policy.operand_defaults, registry=""))
    users = {(chart_image, chart_image): {"controller": None}} if chart_image else {}
    for (name, pulled), (_, source) in zip(
        _references(policy, agent_image, environ, systems),
        _references(unmirrored, agent_image, environ, systems),
        strict=True,
    ):
        if images.with_registry(source, registry) != pulled:  # the policy names its repository
            source = pulled
        if _PLACEHOLDER not in source:
            users.setdefault((source, pulled), {})[name] = None
    return [Image(*pair, tuple(names)) for pair, names in users.items()]


def _references(
    policy: PolicySpec, agent_image: str, environ: Mapping[str, str], systems: Sequence[System]
) -> Iterator[tuple[str, str]]:
    """Yield the name of the agent or an operand with each of its images."""
    # What is in a ConfigMap chooses no image, so none has to be at hand.
    operands = {name: replace(settings, config=None) for name, settings in policy.operands.items()}
    renderer, name = render.Renderer(replace(policy, operands=operands), environ), AGENT
    try:
        agent, *_ = _images_of(renderer.agent(AgentSettings(agent_image), "info"))
        yield AGENT, agent
        gate = Gate(agent, "IfNotPresent", (), {})
        for name, use in render.enabled_operands(policy).items():
            for daemon_set in _daemon_sets(renderer, use, gate, systems):
                yield from ((name, image) for image in _images_of(daemon_set))
    except OperandError as error:
        error.args = (f"{name}: {error}",)
        raise


def _daemon_sets(
    renderer: render.Renderer, use: OperandUse, gate: Gate, systems: Sequence[System]
) -> Iterator[Object]:
    if use.role != "Driver":
        yield renderer.operand(use, gate)
        return
    spec = driver_spec_of(use.name, renderer.policy, renderer.environ, _empty_config_map)
    for system in systems:
        if not (build := build_for(spec, system)):
            raise SystemNeededError("OS")
        if spec.suffixed and spec.precompiled and not system.kernel:
            raise SystemNeededError("kernel")
        images.validated(build.image)
        yield renderer.build(use, gate, spec, _empty_config_map, build)


def _empty_config_map(_: str) -> dict[str, str]:
    return {}


def _images_of(daemon_set: Object) -> list[str]:
    pod = daemon_set["spec"]["template"]["spec"]
    containers = (*pod["containers"], *pod.get("initContainers", ()))
    return [container["image"] for container in containers]
