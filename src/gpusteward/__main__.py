"""`python -m gpusteward`: the same as the command."""

from gpusteward.cli.entry import main

main()
