"""What sets the MPS operand's DaemonSet apart from the others."""

import msgspec

from gpusteward.api.operand import MPS_DAEMON
from gpusteward.api.policy import PolicySpec
from gpusteward.cli.commands import supervise
from gpusteward.controller.operands.agent import Gate
from gpusteward.controller.operands.render import Renderer, enabled_operands

GATE = Gate("r.example/team/gpusteward:1", "Never", ("chart",), {})
ROLLING = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 3}}


def rendered(given, **spec):
    operands = {MPS_DAEMON: {"enabled": True, **given}}
    policy = msgspec.convert({"operands": operands, **spec}, PolicySpec)
    return Renderer(policy, {}).operand(enabled_operands(policy)[MPS_DAEMON], GATE)["spec"]


def test_it_runs_the_agents_image_with_flags_that_it_understands():
    pod = rendered({"args": ["--multi-user"]})["template"]["spec"]
    [main] = pod["containers"]
    assert (main["image"], main["imagePullPolicy"]) == (GATE.image, GATE.pull_policy)
    assert pod["imagePullSecrets"] == [{"name": "chart"}]
    options = supervise.parse([*main["command"][2:], *main["args"]])
    assert options.multi_user
    assert str(options.root) in {mount["mountPath"] for mount in main["volumeMounts"]}


def test_only_its_own_setting_lets_an_update_end_its_clients():
    assert rendered({}, operandDefaults={"updateStrategy": ROLLING})["updateStrategy"] == {
        "type": "OnDelete"
    }
    assert rendered({"updateStrategy": ROLLING})["updateStrategy"] == ROLLING
