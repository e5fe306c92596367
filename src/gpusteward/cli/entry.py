"""The entry points. Each imports only what its command needs: no pod loads a terminal library."""

import importlib
import sys

from gpusteward.cli.exits import EXIT_BAD_INPUT, without_traceback

_WITHOUT_CLUSTER = {"gate": "cli.commands.gate", "supervise": "cli.commands.supervise"}
_WITH_CLUSTER = {"agent": "agent.main", "controller": "controller.main", "hook": "controller.hooks"}


def main() -> None:
    """Run `gpusteward` or `kubectl gpu`. The commands for pods parse their own arguments."""
    command, arguments = "".join(sys.argv[1:2]), sys.argv[2:]
    if command in _WITHOUT_CLUSTER:
        _run_module(_WITHOUT_CLUSTER[command], arguments)
    elif command in _WITH_CLUSTER:
        from gpusteward.kube.api import ApiError

        try:
            _run_module(_WITH_CLUSTER[command], arguments)
        except ApiError as error:  # an unusable kubeconfig, or a hook's refused request
            print(f"error: {error}", file=sys.stderr)
            sys.exit(EXIT_BAD_INPUT)
    elif command == "__complete":
        _print_completions(arguments)
    else:
        with without_traceback():
            from gpusteward.cli.app import build

            is_plugin = sys.argv[0].endswith("kubectl-gpu")
            build()(prog_name="kubectl gpu" if is_plugin else "gpusteward")


def complete() -> None:
    """Run `kubectl_complete-gpu`, which kubectl calls to complete `kubectl gpu`."""
    _print_completions(sys.argv[1:])


def _run_module(name: str, arguments: list[str]) -> None:
    importlib.import_module(f"gpusteward.{name}").main(arguments)


def _print_completions(words: list[str]) -> None:
    with without_traceback():
        from gpusteward.cli import completion

        print(*completion.complete(words), sep="\n")
