"""Every image that a policy has nodes pull, read off the pods that it renders to. No I/O."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpusteward.api.change import OperandUse
from gpusteward.api.meta import Model
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import images, render
from gpusteward.controller.operands.agent import AGENT, AgentSettings, Gate
from gpusteward.controller.operands.driver_spec import build_for, driver_spec_of
from gpusteward.controller.operands.operating_systems import System
from gpusteward.vendors.common.pod_templates import Object, OperandError

_CONTROLLER = "controller"
_UNKNOWN = "unknown.invalid/unknown-image"  # stands in for the chart's, and is left out


class SystemNeededError(OperandError):
    """A driver's image depends on something about the nodes that was not said."""

    def __init__(self, part: str) -> None:
        super().__init__(f"its image depends on the nodes' {part}")
        self.part = part


class Image(Model, frozen=True):
    source: str  # where it is without operandDefaults.registry
    pulled_as: str
    used_by: tuple[str, ...]


def list_images(
    policy: PolicySpec, own: str, environ: Mapping[str, str], systems: Sequence[System]
) -> list[Image]:
    """`own` is the chart's image, or empty if that is not known. Raises OperandError."""
    registry, chart = policy.operand_defaults.registry, own or f"{_UNKNOWN}/gpusteward:0"
    unmoved = replace(policy, operand_defaults=replace(policy.operand_defaults, registry=""))
    users = {(own, own): {_CONTROLLER: None}} if own else {}
    for (name, pulled), (_, source) in zip(
        _references(policy, chart, environ, systems),
        _references(unmoved, chart, environ, systems),
        strict=True,
    ):
        if images.with_registry(source, registry) != pulled:  # the policy spells its place out
            source = pulled
        if _UNKNOWN not in source:
            users.setdefault((source, pulled), {})[name] = None
    return [Image(*pair, tuple(names)) for pair, names in users.items()]


def _references(
    policy: PolicySpec, chart: str, environ: Mapping[str, str], systems: Sequence[System]
) -> Iterator[tuple[str, str]]:
    # What is in a ConfigMap chooses no image, so none has to be at hand.
    bare = {name: replace(each, config=None) for name, each in policy.operands.items()}
    renderer, name = render.Renderer(replace(policy, operands=bare), environ), AGENT
    try:
        agent, *_ = _images_of(renderer.agent(AgentSettings(chart), "info"))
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
    recipe = driver_spec_of(use.name, renderer.policy, renderer.environ, _empty)
    for system in systems:
        if not (build := build_for(recipe, system)):
            raise SystemNeededError("OS")
        if recipe.suffixed and recipe.precompiled and not system.kernel:
            raise SystemNeededError("kernel")
        images.validated(build.image)
        yield renderer.build(use, gate, recipe, _empty, build)


def _empty(_: str) -> dict[str, str]:
    return {}


def _images_of(daemon_set: Object) -> list[str]:
    pod = daemon_set["spec"]["template"]["spec"]
    return [each["image"] for each in (*pod["containers"], *pod.get("initContainers", ()))]
