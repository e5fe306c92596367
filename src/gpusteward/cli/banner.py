"""What `status` says of the whole cluster, above its nodes. No I/O."""

from dataclasses import dataclass

from rich.text import Text

from gpusteward.api.policy import LabelExpression
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.cli.output import BAD, CAUTION, text
from gpusteward.cli.render.rollout import HaltStatus, halt_status
from gpusteward.controller.rollout.halts import is_blocking

_MOST_HALTS = 3


@dataclass(frozen=True)
class Banner:
    halts: tuple[HaltStatus, ...] = ()
    observe_only: bool = False
    selector: str = ""  # the policy's, as kubectl spells it

    def lines(self) -> list[Text]:
        lines = [text(f"Halted: {halt.message}", BAD) for halt in self.halts[:_MOST_HALTS]]
        if rest := len(self.halts[_MOST_HALTS:]):
            lines.append(text(f"Halted: {rest} more; see `gpusteward rollout status`", BAD))
        if self.observe_only:
            words = "The policy has observeOnly: GPUs are checked, but not offered or changed."
            lines.append(text(words, CAUTION))
        return lines


NO_BANNER = Banner()


def banner_of(policy: GPUPolicy | None) -> Banner:
    if policy is None:
        return NO_BANNER
    spec, halts = policy.spec, [*filter(is_blocking, policy.status.halts)]
    terms = [*map("=".join, spec.node_selector.items())]
    terms += map(_term, spec.node_selector_expressions)
    observing = spec.observe_only and not any("observe_only" in halt.changes for halt in halts)
    return Banner(tuple(map(halt_status, halts)), observing, ",".join(terms))


def _term(expression: LabelExpression) -> str:
    if expression.values:
        return f"{expression.key} {expression.operator.lower()} ({','.join(expression.values)})"
    return "!" * (expression.operator == "DoesNotExist") + expression.key
