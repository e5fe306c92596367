"""`completion`: prints the script that makes a shell ask `gpusteward __complete`."""

from enum import StrEnum
from importlib import resources
from typing import Annotated

import typer


class Shell(StrEnum):
    """The shells that have a script."""

    bash = "bash"
    zsh = "zsh"
    fish = "fish"


def completion(
    shell: Annotated[Shell, typer.Argument(help="The shell that will read it.")],
) -> None:
    """Print the script that completes commands, options and names.

    Load it with `source <(gpusteward completion bash)`, likewise in zsh after compinit, or with
    `gpusteward completion fish | source`. `kubectl gpu` needs only kubectl's own completion.
    """
    print((resources.files("gpusteward.cli") / "shells" / f"complete.{shell}").read_text(), end="")
