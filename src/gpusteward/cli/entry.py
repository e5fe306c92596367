"""Where every command starts. Those that run in pods never load the terminal libraries."""

import importlib
import sys

from gpusteward.cli.exits import without_traceback

_IN_PODS = {"agent": "agent.main", "controller": "controller.main", "hook": "controller.hooks"}


def main() -> None:
    if sys.argv[1:2] == ["gate"]:
        from gpusteward.cli.commands import gate

        gate.main(sys.argv[2:])
    elif sys.argv[1:2] == ["supervise"]:
        from gpusteward.cli.commands import supervise

        supervise.main(sys.argv[2:])
    elif sys.argv[1:2] and sys.argv[1] in _IN_PODS:
        from gpusteward.kube.api import ApiError

        try:
            importlib.import_module(f"gpusteward.{_IN_PODS[sys.argv[1]]}").main(sys.argv[2:])
        except ApiError as error:  # an unusable kubeconfig, or a hook's refused request
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
    elif sys.argv[1:2] == ["__complete"]:
        _complete(sys.argv[2:])
    else:
        with without_traceback():
            from gpusteward.cli.app import build

            build()(
                prog_name="kubectl gpu" if sys.argv[0].endswith("kubectl-gpu") else "gpusteward"
            )


def complete() -> None:
    """kubectl runs `kubectl_complete-gpu` to complete the arguments of `kubectl gpu`."""
    _complete(sys.argv[1:])


def _complete(words: list[str]) -> None:
    with without_traceback():
        import typer.main

        from gpusteward.cli import app, completion

        print(*completion.answer(typer.main.get_command(app.build()), words), sep="\n")
